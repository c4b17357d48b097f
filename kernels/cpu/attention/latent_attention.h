// Latent attention over what the pages hold. Part of generic.h.
//
// All heads read the same entries, so here the lanes of a vector are queries, and an entry is widened once
// for many of them. As in attention.h, chunks start at fixed positions and a masked key adds exactly zero.

constexpr int kLatentChunk = 48;

// Consecutive queries of one row, counted over its tokens and their heads. With picks, a window or
// compressed entries, of one token.
struct QueryRange {
  int64_t row, first, count;
};

// Those at the positions from `start` on, or with `picks` at those that it lists from there on.
template <typename Stored>
PODLINE_OUTLINE void widen_entries(const LatentAttention<Stored>& problem, int64_t row, const int32_t* picks,
                                   int64_t start, int64_t count, float* target) {
  const int64_t width = problem.width, page_size = problem.page_size;
  for (int64_t place = start; place < start + count; ++place, target += width) {
    const int64_t position = picks ? picks[place] : place;
    const int64_t page = problem.rows.page_table(row)[position / page_size], offset = position % page_size;
    const Stored* entry = problem.pages + (page * page_size + offset) * width;
    for (int64_t d = 0; d < width; d += kLanes) {
      Floats numbers = load(entry + d);
      if constexpr (kIsScaled<Stored>) {
        const int64_t part = d >= problem.latent_dim;
        numbers *= problem.scales[(2 * page + part) * page_size + offset] * kLoadFactor<Stored>;
      }
      store(target + d, numbers);
    }
  }
}

// target[row] = target[row] * decays + the sum of factors[row * row_step + depth * depth_step] * lines[depth]
template <int kRows, int kVectors>
PODLINE_OUTLINE void add_lines(const float* factors, int64_t row_step, int64_t depth_step, const float* lines,
                               int64_t depths, const Floats (&decays)[kVectors], float* target) {
  constexpr int kWidth = kVectors * kLanes;
  Tile<kRows, kVectors> tile;
  for (int64_t depth = 0; depth < depths; ++depth, factors += depth_step, lines += kWidth) {
    Floats vectors[kVectors];
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = load(lines + v * kLanes);
    tile.accumulate(factors, row_step, vectors);
  }
  tile.merge(target, kWidth, [&](Floats sum, int, int v, const float* old) PODLINE_FLAT {
    return multiply_add(load(old), decays[v], sum);
  });
}

template <int kVectors, typename Stored>
void attend_range(const LatentAttention<Stored>& problem, const QueryRange& range) {
  constexpr int kWidth = kVectors * kLanes;
  const int64_t width = problem.width, latent_dim = problem.latent_dim;
  float* const queries = scratch((width + latent_dim) * kWidth + kLatentChunk * width);
  float *const sums = queries + width * kWidth, *const entries = sums + latent_dim * kWidth;
  std::fill(queries, entries, 0.0f);

  Ints positions[kVectors] = {};
  for (int64_t lane = 0; lane < range.count; ++lane) {
    const int64_t query = range.first + lane;
    positions[lane / kLanes][lane % kLanes] = problem.rows.position(range.row, query / problem.heads);
    for (int64_t d = 0; d < width; ++d) {
      queries[d * kWidth + lane] = problem.queries[query * width + d] * (problem.scale * kLog2E);
    }
  }
  const int64_t last_token = (range.first + range.count - 1) / problem.heads;
  const int32_t* const picks = problem.picks ? problem.picks + last_token * problem.pick_count : nullptr;
  const int64_t seen = problem.seen(range.row, last_token);
  const int64_t length = picks ? std::min(seen, problem.pick_count) : seen;

  Floats peaks[kVectors], totals[kVectors] = {}, decays[kVectors] = {};
  for (Floats& peak : peaks) peak = splat(std::numeric_limits<float>::lowest());
  for (int64_t start = std::max<int64_t>(seen - problem.window, 0); start < length; start += kLatentChunk) {
    const int count = std::min<int64_t>(kLatentChunk, length - start);
    widen_entries(problem, range.row, picks, start, count, entries);
    alignas(kCacheLine) float scores[kLatentChunk][kWidth] = {};
    for_each_tile(count, [&](auto height, int64_t key) {
      add_lines<decltype(height)::value>(entries + key * width, width, 1, queries, width, decays, scores[key]);
    });

    for (int v = 0; v < kVectors; ++v) {
      const Floats old_peak = peaks[v], hidden = splat(-std::numeric_limits<float>::infinity());
      for (int key = 0; key < count; ++key) {
        float* const line = scores[key] + v * kLanes;
        store(line, positions[v] >= int32_t(start + key) ? load(line) : hidden);
        peaks[v] = max(peaks[v], load(line));
      }
      decays[v] = exp2(old_peak - peaks[v]);
      totals[v] *= decays[v];
      for (int key = 0; key < count; ++key) {
        float* const line = scores[key] + v * kLanes;
        store(line, exp2(load(line) - peaks[v]));
        totals[v] += load(line);
      }
    }
    for_each_tile(latent_dim, [&](auto height, int64_t d) {
      add_lines<decltype(height)::value>(entries + d, 1, width, scores[0], count, decays, sums + d * kWidth);
    });
  }

  for (int64_t lane = 0; lane < range.count; ++lane) {
    float* const target = problem.result + (range.first + lane) * latent_dim;
    const float total = totals[lane / kLanes][lane % kLanes], share = length ? 1 / total : 0;
    problem.log_totals[range.first + lane] = __builtin_logf(total) + peaks[lane / kLanes][lane % kLanes] / kLog2E;
    for (int64_t d = 0; d < latent_dim; ++d) target[d] = sums[d * kWidth + lane] * share;
  }
}

template <typename Stored>
void attend_latents(const LatentAttention<Stored>& problem) {
  std::vector<QueryRange> ranges;
  for (int64_t row = 0; row < problem.rows.count; ++row) {
    const int64_t end = problem.rows.bounds[row + 1] * problem.heads;
    for (int64_t first = problem.rows.bounds[row] * problem.heads; first < end; first += ranges.back().count) {
      const int64_t alike = problem.reads_by_token() ? problem.heads - first % problem.heads : end - first;
      ranges.push_back({row, first, std::min<int64_t>(2 * kLanes, alike)});
    }
  }
  parallel_for(ranges.size(), [&](int64_t task) {
    if (ranges[task].count > kLanes) attend_range<2>(problem, ranges[task]);
    else attend_range<1>(problem, ranges[task]);
  });
}
