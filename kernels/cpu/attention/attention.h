// Ragged paged attention with an online softmax. Part of generic.h.
//
// Keys are taken in chunks that start at fixed positions, and a masked key adds exactly zero. So a
// token's result is the same whether it is decoded alone or is part of a long prompt.

constexpr int kChunkSpans = 8;
constexpr int kChunkLength = kChunkSpans * kSpanLength;
// How many queries (tokens times the heads of a group) share one pass over the keys.
constexpr int kBlockQueries = 48;

// Consecutive tokens of one row, with the query heads that share one KV head.
struct QueryBlock {
  int64_t row, kv_head, first_token, tokens;
};

// The positions that a block reads, from `first` to `last`.
template <typename Stored>
struct Reach {
  const Attention<Stored>& problem;
  const QueryBlock& block;
  int64_t first_query = problem.rows.position(block.row, block.first_token);
  int64_t first = problem.first_visible(first_query);
  int64_t last = problem.rows.last_visible(block.row, block.first_token + block.tokens - 1);

  // A position outside is taken for the nearest within.
  int64_t find_span(int64_t position) const {
    return problem.find_span(block.row, block.kv_head, std::clamp(position, first, last));
  }
};

// Of the kChunkLength keys from `start` on, those from index `begin` to `end`, and their values.
template <typename Stored>
struct Chunk {
  int64_t start, begin, end;
  // Spans outside those indices repeat the nearest within, so that all can be read.
  const Stored* spans[kChunkSpans];
  const float* scales[kChunkSpans];
  // For each span, the one that is read a chunk later. Past the block's end, those are the next block's.
  const Stored* ahead[kChunkSpans];

  Chunk(const Reach<Stored>& reach, const Reach<Stored>& next, int64_t start)
      : start(start), begin(index_of(reach.first)), end(index_of(reach.last + 1)) {
    const Attention<Stored>& problem = reach.problem;
    const int64_t stop = (reach.last & -kSpanLength) + kSpanLength;
    const int64_t lead = std::min<int64_t>(kChunkLength, stop - (reach.first & -kSpanLength));
    for (int index = 0; index < kChunkSpans; ++index) {
      const int64_t position = start + index * kSpanLength, later = position + lead;
      const int64_t span = reach.find_span(position);
      spans[index] = problem.entries_of(span);
      ahead[index] = problem.entries_of(later < stop ? reach.find_span(later)
                                                     : next.find_span(next.first + later - stop));
      if constexpr (kIsScaled<Stored>) prefetch<2 * kSpanLength>(scales[index] = problem.scales_of(span));
    }
  }

  int64_t index_of(int64_t position) const { return std::clamp<int64_t>(position - start, 0, kChunkLength); }

  const Stored* key(uint64_t index) const { return spans[index / kSpanLength] + index % kSpanLength; }

  // Multiplies a line of scores or weights by the keys' scales, or with an offset of kSpanLength the values'.
  PODLINE_INLINE void apply_scales(float* line, int offset) const {
    if constexpr (kIsScaled<Stored>) {
      for (uint32_t key = begin / kLanes * kLanes; key < end; key += kLanes) {
        const Floats factors = load(scales[key / kSpanLength] + offset + key % kSpanLength);
        store(line + key, load(line + key) * (factors * kLoadFactor<Stored>));
      }
    }
  }

  // Scores are in base 2, and `cap` is not. tanh(u) is (1 - e^-2u) / (1 + e^-2u).
  PODLINE_INLINE void apply_cap(float* line, float cap) const {
    for (uint32_t key = begin / kLanes * kLanes; key < end; key += kLanes) {
      const Floats scores = load(line + key), small = exp2(max(scores, -scores) * (-2 / cap));
      const Floats sizes = (1 - small) / (1 + small) * (cap * kLog2E);
      store(line + key, scores < 0 ? -sizes : sizes);
    }
  }
};

// scores = queries · keys. On the way, it fetches the values, which lie right behind the keys.
template <int kRows, typename Stored>
PODLINE_OUTLINE void score_keys(const float* queries, const Chunk<Stored>& chunk, int64_t head_dim,
                                float* scores) {
  constexpr bool kOneSpan = 2 * kLanes <= kSpanLength;
  const int64_t to_values = kSpanLength * head_dim;
  for (int64_t first = chunk.begin & -(2 * kLanes); first < chunk.end; first += 2 * kLanes) {
    const Stored *keys = chunk.key(first), *more_keys = chunk.key(first + kLanes);
    Tile<kRows, 2> tile;
    PODLINE_PRAGMA(GCC unroll 2)
    for (int64_t d = 0; d < head_dim; ++d, keys += kSpanLength, more_keys += kSpanLength) {
      Floats vectors[2];
      prefetch<1>(keys + to_values);
      if constexpr (kOneSpan) {
        load_pair(keys, vectors);
      } else {
        prefetch<1>(more_keys + to_values);
        vectors[0] = load(keys);
        vectors[1] = load(more_keys);
      }
      tile.accumulate(queries + d, head_dim, vectors);
    }
    if constexpr (kOneSpan) tile.template restore_order<Stored>();
    tile.write(scores + first, kChunkLength);
  }
}

// sums = sums * decays + weights · values, for one or two vectors of the head from `column` on. It keeps
// to the chunk's indices, since an unused position may hold NaN. On the way, it fetches later keys.
template <int kRows, int kVectors, typename Stored>
PODLINE_OUTLINE void add_values(const float* weights, const float* decays, const Chunk<Stored>& chunk,
                                int64_t head_dim, int64_t column, float* sums) {
  Tile<kRows, kVectors> tile;
  for (int64_t key = chunk.begin; key < chunk.end;) {
    const int64_t first = key & -kSpanLength, end = std::min(first + kSpanLength, chunk.end);
    const Stored* value = chunk.key(first) + (kSpanLength + key - first) * head_dim + column;
    const Stored* ahead = chunk.ahead[first / kSpanLength] + kSpanLength * column;
    for (; key < end; ++key, value += head_dim, ahead += kVectors * kLanes) {
      Floats vectors[kVectors];
      prefetch<kVectors * kLanes>(ahead);
      if constexpr (kVectors == 2) {
        load_pair(value, vectors);
      } else {
        vectors[0] = load(value);
      }
      tile.accumulate(weights + key, kChunkLength, vectors);
    }
  }
  if constexpr (kVectors == 2) tile.template restore_order<Stored>();
  tile.merge(sums + column, head_dim, [&](Floats sum, int row, int, const float* old) PODLINE_FLAT {
    return multiply_add(load(old), splat(decays[row]), sum);
  });
}

// One query's softmax so far, in base 2.
struct Softmax {
  float peak = std::numeric_limits<float>::lowest();
  float total = 0;

  // Turns a chunk's `length` scores into weights, which are zero but for those from `begin` to `end`.
  // Returns the factor that brings earlier weights to the same scale.
  PODLINE_OUTLINE float absorb(float* scores, int length, int begin, int end) {
    const Floats hidden = splat(-std::numeric_limits<float>::infinity());
    for (int key = 0; key < begin; key += kLanes) {
      store(scores + key, lane_numbers(Lanes{}) + key < begin ? hidden : load(scores + key));
    }
    for (int key = end / kLanes * kLanes; key < length; key += kLanes) {
      store(scores + key, lane_numbers(Lanes{}) + key < end ? load(scores + key) : hidden);
    }
    Floats peaks = splat(peak);
    for (int key = 0; key < length; key += kLanes) peaks = max(peaks, load(scores + key));
    const float new_peak = max_of_lanes(peaks);

    Floats totals{};
    for (int key = 0; key < length; key += kLanes) {
      const Floats weights = exp2(load(scores + key) - new_peak);
      store(scores + key, weights);
      totals += weights;
    }
    const float decay = exp2(splat(peak - new_peak))[0];
    peak = new_peak;
    total = total * decay + sum_of_lanes(totals);
    return decay;
  }
};

PODLINE_INLINE void scale(const float* source, float factor, float* target, int64_t size) {
  for (int64_t d = 0; d < size; d += kLanes) store(target + d, load(source + d) * factor);
}

// One of a token's queries or keys, after RoPE and times `factor`.
template <typename Stored>
PODLINE_OUTLINE void read_rotated(const Attention<Stored>& problem, int64_t token, int64_t head, float factor,
                                  float* __restrict target) {
  const float* source = problem.head_of(token, head);
  const int64_t half = problem.waves;
  for (int64_t d = 2 * half; d < problem.head_dim; ++d) target[d] = source[d] * factor;
  const float *cos = problem.cos + token * half, *sin = problem.sin + token * half;
  for (int64_t d = 0; d < half; ++d) {
    target[d] = (source[d] * cos[d] - source[half + d] * sin[d]) * factor;
    target[half + d] = (source[half + d] * cos[d] + source[d] * sin[d]) * factor;
  }
}

// `next` is the block that this thread is likely to be given next.
template <typename Stored>
void attend_block(const Attention<Stored>& problem, const QueryBlock& block, const QueryBlock& next) {
  const int64_t head_dim = problem.head_dim, group = problem.heads / problem.kv_heads;
  const int64_t count = block.tokens * group;
  const Reach<Stored> reach{problem, block}, next_reach{problem, next};
  const auto token_of = [&](int64_t query) { return block.first_token + query / group; };
  const auto head_of = [&](int64_t query) { return block.kv_head * group + query % group; };

  float *const queries = scratch(2 * count * head_dim), *const sums = queries + count * head_dim;
  std::fill_n(sums, count * head_dim, 0.0f);
  std::vector<Softmax> softmaxes(count);
  for (int64_t query = 0; query < count; ++query) {
    read_rotated(problem, token_of(query), head_of(query), problem.scale * kLog2E,
                 queries + query * head_dim);
    if (problem.sinks) softmaxes[query] = {problem.sinks[head_of(query)] * kLog2E, 1};
  }

  for (int64_t start = reach.first & -kChunkLength; start <= reach.last; start += kChunkLength) {
    const Chunk<Stored> chunk(reach, next_reach, start);
    for_each_tile(count, [&](auto height, int64_t first) {
      constexpr int kRows = decltype(height)::value;
      alignas(kCacheLine) float scores[kRows][kChunkLength];
      score_keys<kRows>(&queries[first * head_dim], chunk, head_dim, scores[0]);

      float decays[kRows];
      for (int row = 0; row < kRows; ++row) {
        const int64_t position = reach.first_query + (first + row) / group;
        const int64_t begin = chunk.index_of(problem.first_visible(position));
        const int64_t end = chunk.index_of(problem.rows.last_visible(block.row, token_of(first + row)) + 1);
        chunk.apply_scales(scores[row], 0);
        if (problem.cap) chunk.apply_cap(scores[row], problem.cap);
        decays[row] = softmaxes[first + row].absorb(scores[row], chunk.end, begin, end);
        chunk.apply_scales(scores[row], kSpanLength);
      }

      float* tile_sums = &sums[first * head_dim];
      int64_t column = 0;
      for (; column + 2 * kLanes <= head_dim; column += 2 * kLanes) {
        add_values<kRows, 2>(scores[0], decays, chunk, head_dim, column, tile_sums);
      }
      if (column < head_dim) {
        add_values<kRows, 1>(scores[0], decays, chunk, head_dim, column, tile_sums);
      }
    });
  }

  for (int64_t query = 0; query < count; ++query) {
    float* target = problem.result + (token_of(query) * problem.heads + head_of(query)) * head_dim;
    scale(&sums[query * head_dim], 1 / softmaxes[query].total, target, head_dim);
  }
}

template <typename Stored>
std::vector<QueryBlock> cut_into_blocks(const Attention<Stored>& problem) {
  const int64_t block_tokens = std::max<int64_t>(1, kBlockQueries / (problem.heads / problem.kv_heads));
  std::vector<QueryBlock> blocks;
  for (int64_t row = 0; row < problem.rows.count; ++row) {
    const int64_t end = problem.rows.bounds[row + 1];
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      for (int64_t token = problem.rows.bounds[row]; token < end; token += block_tokens) {
        blocks.push_back({row, kv_head, token, std::min(block_tokens, end - token)});
      }
    }
  }
  return blocks;
}
