// The indexer of sparse attention: see kernels/sparse. Part of generic.h.
//
// The lanes of a vector are one token's heads, which all read the same keys.

template <int kVectors, typename Stored>
void score_by_heads(const Indexer<Stored>& problem, int64_t row, int64_t token, int64_t length, float* scores) {
  constexpr int kWidth = kVectors * kLanes;
  const LatentAttention<Stored>& keys = problem.keys;
  const int64_t width = keys.width;
  const int64_t groups = ceil_div(keys.heads, kWidth);
  float* const queries = scratch(groups * (width + 1) * kWidth + kLatentChunk * width);
  float *const weights = queries + groups * width * kWidth, *const entries = weights + groups * kWidth;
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
      scores[start + key] = sum_of_lanes(sums[key]);
    }
  }
}

// A few heads would leave most lanes empty, so here those are a key's numbers.
template <typename Stored>
void score_by_numbers(const Indexer<Stored>& problem, int64_t row, int64_t token, int64_t length, float* scores) {
  const LatentAttention<Stored>& keys = problem.keys;
  const int64_t width = keys.width;
  float* const entries = scratch(kLatentChunk * width);
  for (int64_t start = 0; start < length; start += kLatentChunk) {
    const int count = std::min<int64_t>(kLatentChunk, length - start);
    widen_entries(keys, row, nullptr, start, count, entries);
    for (int key = 0; key < count; ++key) {
      float score = 0;
      for (int64_t line = token * keys.heads; line < (token + 1) * keys.heads; ++line) {
        Floats sum = {};
        for (int64_t d = 0; d < width; d += kLanes) {
          sum = multiply_add(load(keys.queries + line * width + d), load(entries + key * width + d), sum);
        }
        score += problem.weights[line] * std::max(sum_of_lanes(sum), 0.0f);
      }
      scores[start + key] = score;
    }
  }
}

template <typename Stored>
void pick_for_token(const Indexer<Stored>& problem, int64_t row, int64_t token) {
  const int64_t heads = problem.keys.heads, length = problem.keys.seen(row, token);
  const int64_t blocks = ceil_div(length, problem.block);
  int32_t* const picks = problem.picks + token * problem.count;
  if (blocks <= problem.count) {
    for (int64_t place = 0; place < blocks; ++place) picks[place] = place;
    return;
  }

  std::vector<float> room(length + blocks);
  float *const scores = room.data(), *const ranked = scores + length;
  if (2 * heads <= kLanes) score_by_numbers(problem, row, token, length, scores);
  else if (heads <= kLanes) score_by_heads<1>(problem, row, token, length, scores);
  else score_by_heads<2>(problem, row, token, length, scores);
  std::replace_if(scores, ranked, [](float score) { return score != score; }, 0.0f);  // NaN has no place in an order.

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
    pick_for_token(problem, row, token);
  });
}
