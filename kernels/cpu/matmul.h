// x times packed weights. Part of generic.h.
//
// Every output is one chain of multiply-adds in the order of the inputs, whatever the tile's shape.
// That is why a token's result does not depend on the other tokens. With scales, there is one chain
// for each block of inputs, and the blocks' sums are scaled and added in order.

// A block of tokens should stay in the L2 cache while the panels stream past it.
constexpr int64_t kTokenBlockBytes = 192 << 10;
constexpr int64_t kMinTokenBlock = 48;
constexpr int64_t kMaxTokenBlock = 96;
// How far ahead to fetch when a panel is read only once.
constexpr int64_t kStreamAheadBytes = 2048;
// One token is bound by memory, and a core reads three streams a third faster than it reads one.
constexpr int kStreams = 3;

// A low tile has registers left to span a whole panel.
constexpr int tile_vectors(int rows) { return rows <= 2 ? kPanelWidth / kLanes : 2; }

// Consecutive tokens of one group, few enough to stay in the cache.
struct TokenBlock {
  int64_t first_panel, first_token, tokens;  // Panels are counted across the groups.
};

// Multiplies a tile of tokens by kVectors vectors of outputs, from `column` of a panel on.
template <int kRows, int kVectors, typename Weight>
PODLINE_OUTLINE void multiply_tile(const Matmul<Weight>& problem, int64_t token, int64_t panel, int column,
                                   float* result, Prefetcher& prefetcher) {
  const int64_t inputs = problem.inputs, blocks = kIsScaled<Weight> ? problem.blocks : 1;
  const float* x = problem.x + token * inputs;
  const Weight* weights = problem.panels + panel * inputs * kPanelWidth + column;
  auto [ahead, step] = prefetcher;

  for (int64_t block = 0; block < blocks; ++block) {
    Tile<kRows, kVectors> tile;
    const float* const end = x + inputs / blocks;
    PODLINE_PRAGMA(GCC unroll 2)
    for (; x != end; ++x, weights += kPanelWidth, ahead += step) {
      prefetch<kVectors * kLanes>(reinterpret_cast<Weight*>(ahead));
      Floats vectors[kVectors];
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; v += 2) load_pair(weights + v * kLanes, vectors + v);
      tile.accumulate(x, inputs, vectors);
    }
    if constexpr (kIsScaled<Weight>) {
      const float* source = problem.scales + (panel * blocks + block) * kPanelWidth + column;
      Floats scales[kVectors];
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) scales[v] = load(source + v * kLanes) * kLoadFactor<Weight>;
      if (block == 0) Tile<kRows, kVectors>{}.write(result, kPanelWidth);
      tile.add_scaled_to(result, kPanelWidth, scales);
    } else {
      tile.template restore_order<Weight>();
      tile.write(result, kPanelWidth);
    }
  }
  prefetcher.address = ahead;
}

// Gives each token of the block kPanelWidth sums. On the way, it fetches the panel that this thread is likely
// to read next, and what `finish_panel` will touch from `first_output` on.
template <typename Weight>
void multiply_panel(const Matmul<Weight>& problem, const TokenBlock& block, int64_t panel, int64_t next_panel,
                    int64_t first_output, float* sums) {
  constexpr int64_t kInputBytes = kPanelWidth * sizeof(Weight);
  const int64_t tile_width = tile_vectors(block.tokens) * kLanes;
  const int64_t panel_bytes = problem.panel_size() * sizeof(Weight);
  const int64_t passes = ceil_div(block.tokens, kTileRows) * kPanelWidth / tile_width;
  const int64_t ahead = passes == 1 ? panel * panel_bytes + kStreamAheadBytes : next_panel * panel_bytes;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(problem.panels) + ahead, ceil_div(kInputBytes, passes)};

  for_each_tile(block.tokens, [&](auto height, int64_t row) {
    constexpr int kRows = decltype(height)::value, kVectors = tile_vectors(kRows);
    for (int64_t token = block.first_token + row; token < block.first_token + row + kRows; ++token) {
      const int64_t offset = token * problem.outputs + first_output;
      prefetch<kPanelWidth>(problem.result + offset);
      if (problem.fusion.residual) prefetch<kPanelWidth>(problem.fusion.residual + offset);
    }
    for (int column = 0; column < kPanelWidth; column += kVectors * kLanes) {
      const int64_t token = block.first_token + row;
      float* const result = sums + row * kPanelWidth + column;
      if constexpr (kIsNibbles<Weight>) {
        multiply_nibbles<kRows, kVectors>(problem, token, panel, column, result, prefetcher);
      } else {
        multiply_tile<kRows, kVectors>(problem, token, panel, column, result, prefetcher);
      }
    }
  });
}

// With bytes, the limit is not memory but widening them.
template <typename Weight>
bool is_memory_bound(const Matmul<Weight>&, const TokenBlock& block) {
  return block.tokens == 1 && !kIsScaled<Weight>;
}

// Weights that are read once would push Python's working set out of the shared cache on every step.
// On AMD's cores a hint prevents that, and makes one stream a tenth faster.
PODLINE_INLINE bool reads_past_cache() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <int kCount, typename Weight>
PODLINE_INLINE void prefetch_stream(const Weight* weights, bool once) {
  once ? prefetch<kCount, Locality::kOnce>(weights) : prefetch<kCount>(weights);
}

// One token times kPanels panels at once, which are `gap` apart and have no scales.
template <int kPanels, typename Weight>
PODLINE_OUTLINE void stream_panels(const Matmul<Weight>& problem, int64_t token, int64_t panel, int64_t gap,
                                   float* sums) {
  constexpr int kPairs = kPanelWidth / (2 * kLanes);
  const bool once = reads_past_cache();
  const int64_t inputs = problem.inputs, stride = gap * inputs * kPanelWidth;
  const float* x = problem.x + token * inputs;
  const Weight* weights = problem.panels + panel * inputs * kPanelWidth;
  Tile<1, 2> tiles[kPanels * kPairs];
  for (int64_t input = 0; input < inputs; ++input, weights += kPanelWidth) {
    PODLINE_UNROLL
    for (int pair = 0; pair < kPanels * kPairs; ++pair) {
      const Weight* source = weights + pair / kPairs * stride + pair % kPairs * 2 * kLanes;
      if (pair % kPairs == 0) prefetch_stream<kPanelWidth>(source + (once ? 4 : 8) * kPanelWidth, once);
      Floats vectors[2];
      load_pair(source, vectors);
      tiles[pair].accumulate(x + input, 0, vectors);
    }
  }
  PODLINE_UNROLL
  for (int pair = 0; pair < kPanels * kPairs; ++pair) {
    tiles[pair].template restore_order<Weight>();
    tiles[pair].write(sums + pair * 2 * kLanes, 0);
  }
}

template <int kPanels, typename Weight>
void stream(const Matmul<Weight>& problem, int64_t token, int64_t panel, int64_t gap, float* sums) {
  if constexpr (kIsNibbles<Weight>) {
    const Weight* first = problem.panels + panel * problem.panel_size();
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(first + 8 * kPanelWidth), kPanelWidth * sizeof(Weight)};
    multiply_nibbles<1, kPanels * kPanelWidth / kLanes>(problem, token, panel, 0, sums, prefetcher, gap);
  } else {
    stream_panels<kPanels>(problem, token, panel, gap, sums);
  }
}

// A block's results from the `index`th kPanelWidth outputs.
template <typename Problem>
void compute_columns(const Problem& problem, const TokenBlock& block, int64_t index) {
  const int64_t outputs = problem.outputs, panel = block.first_panel + index, column = index * kPanelWidth;
  const int64_t offset = block.first_token * outputs + column;
  const Fusion& fusion = problem.fusion;
  alignas(kCacheLine) float sums[2 * kMaxTokenBlock * kPanelWidth];
  float* const more_sums = sums + block.tokens * kPanelWidth;

  if (fusion.gate != Gate::kNone) {
    const int64_t gap = outputs / kPanelWidth;
    if (is_memory_bound(problem, block)) {
      stream<2>(problem, block.first_token, panel, gap, sums);
    } else {
      multiply_panel(problem, block, panel, panel + gap, column, sums);
      multiply_panel(problem, block, panel + gap, panel + 1, column, more_sums);
    }
  } else if (is_memory_bound(problem, block) && index < outputs / (kStreams * kPanelWidth) * kStreams) {
    if (index % kStreams) return;  // The first of its three has computed it.
    // The panels are far apart, so that the next task goes on with what this one has fetched ahead.
    const int64_t gap = outputs / (kStreams * kPanelWidth), first = index / kStreams;
    stream<kStreams>(problem, block.first_token, block.first_panel + first, gap, sums);
    for (int each = 0; each < kStreams; ++each) {
      const int64_t place = block.first_token * outputs + (first + each * gap) * kPanelWidth;
      finish_panel(sums + each * kPanelWidth, nullptr, fusion, problem.result, place, kPanelWidth);
    }
    return;
  } else {
    multiply_panel(problem, block, panel, panel + 1, column, sums);
  }
  for (int64_t row = 0; row < block.tokens; ++row) {
    finish_panel(sums + row * kPanelWidth, more_sums + row * kPanelWidth, fusion, problem.result,
                 offset + row * outputs, std::min<int64_t>(kPanelWidth, outputs - column));
  }
}

// The problem's type chooses the arithmetic, by its own `multiply_panel`, `stream` and `is_memory_bound`.
template <typename Problem>
void multiply_groups(const Problem& problem) {
  const int64_t columns = ceil_div(problem.outputs, kPanelWidth);
  const int64_t panels = problem.fusion.gate == Gate::kNone ? columns : 2 * columns;
  const int64_t fitting = kTokenBlockBytes / (std::max<int64_t>(problem.inputs, 1) * sizeof(float));
  const int64_t most = std::clamp(fitting / kTileRows * kTileRows, kMinTokenBlock, kMaxTokenBlock);

  std::vector<TokenBlock> blocks;
  int64_t token = 0;
  for (int64_t group = 0; group < problem.groups; ++group) {
    const int64_t end = token + problem.sizes[group];
    for (int64_t left = ceil_div(end - token, most); left > 0; --left) {
      const int64_t tiles = ceil_div(end - token, left * kTileRows);
      blocks.push_back({group * panels, token, std::min(tiles * kTileRows, end - token)});
      token += blocks.back().tokens;
    }
  }
  parallel_for(blocks.size() * columns,
               [&](int64_t task) { compute_columns(problem, blocks[task / columns], task % columns); });
}

template <typename Weight>
void matmul(const Matmul<Weight>& given) {
  Matmul<Weight> problem = given;
  if (given.fusion.norm_gains) {
    const int64_t inputs = given.inputs, tokens = std::accumulate(given.sizes, given.sizes + given.groups, 0);
    float* const normed = scratch(tokens * inputs);
    for_each_token(tokens, inputs, [&](int64_t token) {
      normalize_token(given.x + token * inputs, inputs, given.fusion, normed + token * inputs);
    });
    problem.x = normed;
  }
  multiply_groups(problem);
}
