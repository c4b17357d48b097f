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

// Of the kChunkLength keys from `start` on, those from index `begin` to `end`, and their values.
template <typename Stored>
struct Chunk {
  int64_t start, begin, end;
  // Spans outside those indices repeat the nearest within, so that all can be read.
  const Stored* spans[kChunkSpans];
  const float* scales[kChunkSpans];

  // The block reads the positions from `first` to `last`.
  Chunk(const Attention<Stored>& problem, const QueryBlock& block, int64_t start, int64_t first, int64_t last)
      : start(start), begin(index_of(first)), end(index_of(last + 1)) {
    for (int index = 0; index < kChunkSpans; ++index) {
      const int64_t position = std::clamp(start + index * kSpanLength, first, last);
      const int64_t span = problem.find_span(block.row, block.kv_head, position);
      spans[index] = problem.entries_of(span);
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
// to the chunk's indices, since an unused position may hold NaN. On the way, it fetches `next`'s keys.
template <int kRows, int kVectors, typename Stored>
PODLINE_OUTLINE void add_values(const float* weights, const float* decays, const Chunk<Stored>& chunk,
                                const Chunk<Stored>& next, int64_t head_dim, int64_t column, float* sums) {
  Tile<kRows, kVectors> tile;
  for (int64_t key = chunk.begin; key < chunk.end;) {
    const int64_t first = key & -kSpanLength, end = std::min(first + kSpanLength, chunk.end);
    const Stored* value = chunk.key(first) + (kSpanLength + key - first) * head_dim + column;
    const Stored* ahead = next.key(first) + kSpanLength * column;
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
  tile.add_to(sums + column, head_dim, decays);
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

template <typename Stored>
void attend_block(const Attention<Stored>& problem, const QueryBlock& block) {
  constexpr float kLog2E = 1.44269504f;
  const int64_t head_dim = problem.head_dim, group = problem.heads / problem.kv_heads;
  const int64_t count = block.tokens * group;
  const int64_t first_position = problem.rows.position(block.row, block.first_token);
  const auto chunk_at = [&](int64_t start) {
    return Chunk<Stored>(problem, block, start, problem.first_visible(first_position),
                         first_position + block.tokens - 1);
  };
  const auto offset_of = [&](int64_t query) {
    const int64_t token = block.first_token + query / group, head = block.kv_head * group + query % group;
    return (token * problem.heads + head) * head_dim;
  };

  std::vector<float> queries(count * head_dim), sums(count * head_dim);
  std::vector<Softmax> softmaxes(count);
  for (int64_t query = 0; query < count; ++query) {
    scale(problem.queries + offset_of(query), problem.scale * kLog2E, &queries[query * head_dim], head_dim);
  }

  for (auto chunk = chunk_at(problem.first_visible(first_position) & -kChunkLength); chunk.end > 0;) {
    const auto next = chunk_at(chunk.start + kChunkLength);
    for_each_tile(count, [&](auto height, int64_t first) {
      constexpr int kRows = decltype(height)::value;
      alignas(kCacheLine) float scores[kRows][kChunkLength];
      score_keys<kRows>(&queries[first * head_dim], chunk, head_dim, scores[0]);

      float decays[kRows];
      for (int row = 0; row < kRows; ++row) {
        const int64_t position = first_position + (first + row) / group;
        const int64_t begin = chunk.index_of(problem.first_visible(position));
        const int64_t end = chunk.index_of(position + 1);
        chunk.apply_scales(scores[row], 0);
        decays[row] = softmaxes[first + row].absorb(scores[row], chunk.end, begin, end);
        chunk.apply_scales(scores[row], kSpanLength);
      }

      float* tile_sums = &sums[first * head_dim];
      int64_t column = 0;
      for (; column + 2 * kLanes <= head_dim; column += 2 * kLanes) {
        add_values<kRows, 2>(scores[0], decays, chunk, next, head_dim, column, tile_sums);
      }
      if (column < head_dim) {
        add_values<kRows, 1>(scores[0], decays, chunk, next, head_dim, column, tile_sums);
      }
    });
    chunk = next;
  }

  for (int64_t query = 0; query < count; ++query) {
    scale(&sums[query * head_dim], 1 / softmaxes[query].total, problem.result + offset_of(query), head_dim);
  }
}

template <typename Stored>
void attend(const Attention<Stored>& problem) {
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
  parallel_for(blocks.size(), [&](int64_t block) { attend_block(problem, blocks[block]); });
}
