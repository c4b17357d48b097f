// Ragged paged attention with an online softmax. Part of generic.h.
//
// Keys are taken in chunks that start at fixed positions, and a masked key adds exactly zero. So a
// token's result is the same whether it is decoded alone or is part of a long prompt.

constexpr int kChunkSpans = 8;
constexpr int kChunkLength = kChunkSpans * kSpanLength;
// How many queries (tokens times the heads of a group) share one pass over the keys.
constexpr int kBlockQueries = 48;
// Fewer new tokens than this are stored sooner than another thread could join in.
constexpr int kMinParallelStore = 4;

PODLINE_INLINE void narrow(float value, float& target) { target = value; }

// Rounds to nearest, ties to even, as XLA does.
PODLINE_INLINE void narrow(float value, BFloat16& target) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  target = BFloat16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <typename Stored>
void store_head(const Attention<Stored>& problem, int64_t kv_head) {
  const int64_t head_dim = problem.head_dim;
  for (int64_t row = 0; row < problem.rows; ++row) {
    for (int64_t token = problem.bounds[row]; token < problem.bounds[row + 1]; ++token) {
      const int64_t position = problem.position(row, token);
      const int64_t source = (token * problem.kv_heads + kv_head) * head_dim;
      Stored* span = problem.span(row, kv_head, position);
      Stored* key = span + position % kSpanLength;
      Stored* value = span + (kSpanLength + position % kSpanLength) * head_dim;
      for (int64_t d = 0; d < head_dim; ++d) narrow(problem.keys[source + d], key[d * kSpanLength]);
      for (int64_t d = 0; d < head_dim; ++d) narrow(problem.values[source + d], value[d]);
    }
  }
}

// Consecutive tokens of one row, with the query heads that share one KV head.
struct QueryBlock {
  int64_t row, kv_head, first_token, tokens;
};

// Up to kChunkLength consecutive keys and their values.
template <typename Stored>
struct Chunk {
  int64_t start, length;
  const Stored* spans[kChunkSpans];  // Those past `length` repeat the last, so that all can be read.

  Chunk(const Attention<Stored>& problem, const QueryBlock& block, int64_t start, int64_t end)
      : start(start), length(std::clamp<int64_t>(end - start, 0, kChunkLength)) {
    for (int span = 0; span < kChunkSpans; ++span) {
      spans[span] = problem.span(block.row, block.kv_head, std::min(start + span * kSpanLength, end - 1));
    }
  }

  const Stored* key(uint64_t index) const { return spans[index / kSpanLength] + index % kSpanLength; }
};

// scores = queries · keys. On the way, it fetches the values, which lie right behind the keys.
template <int kRows, typename Stored>
PODLINE_OUTLINE void score_keys(const float* queries, const Chunk<Stored>& chunk, int64_t head_dim,
                                float* scores) {
  constexpr bool kOneSpan = 2 * kLanes <= kSpanLength;
  const int64_t to_values = kSpanLength * head_dim;
  for (int64_t first = 0; first < chunk.length; first += 2 * kLanes) {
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

// sums = sums * decays + weights · values, for one or two vectors of the head from `column` on. It stops
// at the chunk's length, since an unused position may hold NaN. On the way, it fetches `next`'s keys.
template <int kRows, int kVectors, typename Stored>
PODLINE_OUTLINE void add_values(const float* weights, const float* decays, const Chunk<Stored>& chunk,
                                const Chunk<Stored>& next, int64_t head_dim, int64_t column, float* sums) {
  Tile<kRows, kVectors> tile;
  for (int64_t first = 0; first < chunk.length; first += kSpanLength) {
    const Stored* value = chunk.key(first) + kSpanLength * head_dim + column;
    const Stored* ahead = next.key(first) + kSpanLength * column;
    const int64_t end = std::min(first + kSpanLength, chunk.length);
    for (int64_t key = first; key < end; ++key, value += head_dim, ahead += kVectors * kLanes) {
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

  // Turns a chunk's `length` scores into weights, which are zero from `visible` on.
  // Returns the factor that brings earlier weights to the same scale.
  PODLINE_INLINE float absorb(float* scores, int length, int visible) {
    const Floats hidden = splat(-std::numeric_limits<float>::infinity());
    for (int key = visible / kLanes * kLanes; key < length; key += kLanes) {
      store(scores + key, lane_numbers(Lanes{}) + key < visible ? load(scores + key) : hidden);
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
  const int64_t first_position = problem.position(block.row, block.first_token);
  const int64_t end = first_position + block.tokens;
  const auto offset_of = [&](int64_t query) {
    const int64_t token = block.first_token + query / group, head = block.kv_head * group + query % group;
    return (token * problem.heads + head) * head_dim;
  };

  std::vector<float> queries(count * head_dim), sums(count * head_dim);
  std::vector<Softmax> softmaxes(count);
  for (int64_t query = 0; query < count; ++query) {
    scale(problem.queries + offset_of(query), problem.scale * kLog2E, &queries[query * head_dim], head_dim);
  }

  for (Chunk<Stored> chunk(problem, block, 0, end); chunk.length > 0;) {
    const Chunk<Stored> next(problem, block, chunk.start + kChunkLength, end);
    for_each_tile(count, [&](auto height, int64_t first) {
      constexpr int kRows = decltype(height)::value;
      alignas(kCacheLine) float scores[kRows][kChunkLength];
      score_keys<kRows>(&queries[first * head_dim], chunk, head_dim, scores[0]);

      float decays[kRows];
      for (int row = 0; row < kRows; ++row) {
        const int64_t position = first_position + (first + row) / group;
        const int64_t visible = std::clamp<int64_t>(position + 1 - chunk.start, 0, chunk.length);
        decays[row] = softmaxes[first + row].absorb(scores[row], chunk.length, visible);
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
  // Rows may share pages, so every store comes before any read.
  if (problem.bounds[problem.rows] < kMinParallelStore) {
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) store_head(problem, kv_head);
  } else {
    parallel_for(problem.kv_heads, [&](int64_t kv_head) { store_head(problem, kv_head); });
  }

  const int64_t block_tokens = std::max<int64_t>(1, kBlockQueries / (problem.heads / problem.kv_heads));
  std::vector<QueryBlock> blocks;
  for (int64_t row = 0; row < problem.rows; ++row) {
    const int64_t end = problem.bounds[row + 1];
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      for (int64_t token = problem.bounds[row]; token < end; token += block_tokens) {
        blocks.push_back({row, kv_head, token, std::min(block_tokens, end - token)});
      }
    }
  }
  parallel_for(blocks.size(), [&](int64_t block) { attend_block(problem, blocks[block]); });
}
