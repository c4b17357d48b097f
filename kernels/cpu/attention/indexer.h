// The indexer of sparse attention: see kernels/sparse. Part of generic.h.
//
// The lanes of a vector are one token's heads, which all read the same keys.

template <int kVectors, typename Stored>
void pick_for_token(const Indexer<Stored>& problem, int64_t row, int64_t token) {
  constexpr int kWidth = kVectors * kLanes;
  const LatentAttention<Stored>& keys = problem.keys;
  const int64_t width = keys.width, length = keys.seen(row, token), blocks = ceil_div(length, problem.block);
  int32_t* const picks = problem.picks + token * problem.count;
  if (blocks <= problem.count) {
    for (int64_t place = 0; place < blocks; ++place) picks[place] = place;
    return;
  }

  const int64_t groups = ceil_div(keys.heads, kWidth);
  float* const queries = scratch(groups * (width + 1) * kWidth + kLatentChunk * width + 2 * length);
  float *const weights = queries + groups * width * kWidth, *const entries = weights + groups * kWidth;
  float *const scores = entries + kLatentChunk * width, *const ranked = scores + length;
  std::fill(queries, entries, 0.0f);
  for (int64_t head = 0; head < keys.heads; ++head) {
    weights[head] = problem.weights[token * keys.heads + head];
    for (int64_t d = 0; d < width; ++d) {
      queries[(head / kWidth * width + d) * kWidth + head % kWidth] = keys.queries[(token * keys.heads + head) * width + d];
    }
  }

  const Floats nothing[kVectors] = {};
  for (int64_t start = 0; start < length; start += kLatentChunk) {
    const int count = std::min<int64_t>(kLatentChunk, length - start);
    widen_entries(keys, row, nullptr, start, count, entries);
    Floats sums[kLatentChunk] = {};
    for (int64_t group = 0; group < groups; ++group) {
      alignas(kCacheLine) float products[kLatentChunk][kWidth] = {};
      for_each_tile(count, [&](auto height, int64_t key) {
        add_lines<decltype(height)::value>(entries + key * width, width, 1, queries + group * width * kWidth, width,
                                           nothing, products[key]);
      });
      for (int key = 0; key < count; ++key) {
        for (int v = 0; v < kVectors; ++v) {
          const Floats weight = load(weights + group * kWidth + v * kLanes);
          sums[key] = multiply_add(max(load(products[key] + v * kLanes), Floats{}), weight, sums[key]);
        }
      }
    }
    for (int key = 0; key < count; ++key) {
      const float score = sum_of_lanes(sums[key]);
      scores[start + key] = score == score ? score : 0;  // NaN has no place in an order.
    }
  }

  for (int64_t block = 0, first = 0; problem.block > 1 && block < blocks; ++block, first += problem.block) {
    scores[block] = *std::max_element(scores + first, scores + std::min(first + problem.block, length));
  }
  std::fill(scores + blocks - std::min(problem.latest, blocks), scores + blocks, std::numeric_limits<float>::infinity());
  std::copy_n(scores, blocks, ranked);
  std::nth_element(ranked, ranked + blocks - problem.count, ranked + blocks);
  const float least = ranked[blocks - problem.count];
  int64_t ties = std::count(ranked + blocks - problem.count, ranked + blocks, least);
  for (int64_t position = 0, place = 0; place < problem.count; ++position) {
    if (scores[position] > least || (scores[position] == least && ties-- > 0)) picks[place++] = position;
  }
}

template <typename Stored>
void pick_positions(const Indexer<Stored>& problem) {
  const Rows& rows = problem.keys.rows;
  parallel_for(rows.bounds[rows.count], [&](int64_t token) {
    const int64_t row = std::upper_bound(rows.bounds, rows.bounds + rows.count, token) - rows.bounds - 1;
    if (problem.keys.heads > kLanes) pick_for_token<2>(problem, row, token);
    else pick_for_token<1>(problem, row, token);
  });
}
