// x times packed weights. Part of generic.h.
//
// Every output is one chain of multiply-adds in the order of the inputs, whatever the tile's shape.
// That is why a token's result does not depend on the other tokens. With scales, there is one chain
// for each block of inputs, and the blocks' sums are scaled and added in order.

// A block of tokens should stay in the L2 cache while the panels stream past it.
constexpr int64_t kTokenBlockBytes = 256 << 10;
constexpr int64_t kMinTokenBlock = 48;
// How far ahead to fetch when a panel is read only once.
constexpr int64_t kStreamAheadBytes = 2048;

// A low tile has registers left to span a whole panel.
constexpr int tile_vectors(int rows) { return rows <= 2 ? kPanelWidth / kLanes : 2; }

// Fetches the weights that come next at an even pace, so that memory and arithmetic overlap.
struct Prefetcher {
  uintptr_t address;  // An integer, because it runs past the last panel.
  int64_t step;
};

// Consecutive tokens of one group, few enough to stay in the cache.
struct TokenBlock {
  int64_t first_panel, first_token, tokens;  // Panels are counted across the groups.
};

// Multiplies a tile of tokens by kVectors vectors of outputs, from `column` of a panel on. Vectors
// past the panel's width come from the next panel.
template <int kRows, int kVectors, typename Weight>
PODLINE_OUTLINE void multiply_tile(const Matmul<Weight>& problem, int64_t token, int64_t panel, int column,
                                   float* result, Prefetcher& prefetcher) {
  constexpr int kPanelVectors = kPanelWidth / kLanes;
  const int64_t inputs = problem.inputs, blocks = kIsScaled<Weight> ? problem.blocks : 1;
  const auto offset_of = [](int v, int64_t panel_length) {
    return v / kPanelVectors * panel_length * kPanelWidth + v % kPanelVectors * kLanes;
  };
  const float* x = problem.x + token * inputs;
  const Weight* weights = problem.panels + panel * inputs * kPanelWidth + column;
  auto [ahead, step] = prefetcher;

  for (int64_t block = 0; block < blocks; ++block) {
    Tile<kRows, kVectors> tile;
    const float* const end = x + inputs / blocks;
    PODLINE_PRAGMA(GCC unroll 2)
    for (; x != end; ++x, weights += kPanelWidth, ahead += step) {
      // The CPU follows two panels well enough by itself.
      if constexpr (kVectors <= kPanelVectors) prefetch<kVectors * kLanes>(reinterpret_cast<Weight*>(ahead));
      Floats vectors[kVectors];
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; v += 2) load_pair(weights + offset_of(v, inputs), vectors + v);
      tile.accumulate(x, inputs, vectors);
    }
    if constexpr (kIsScaled<Weight>) {
      const float* source = problem.scales + (panel * blocks + block) * kPanelWidth + column;
      Floats scales[kVectors];
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = load(source + offset_of(v, blocks)) * kLoadFactor<Weight>;
      }
      if (block == 0) Tile<kRows, kVectors>{}.write(result, kPanelWidth);
      tile.add_scaled_to(result, kPanelWidth, scales);
    } else {
      tile.template restore_order<Weight>();
      tile.write(result, kPanelWidth);
    }
  }
  prefetcher.address = ahead;
}

template <typename Weight>
void multiply_panel(const Matmul<Weight>& problem, const TokenBlock& block, int64_t own_panel) {
  const int64_t inputs = problem.inputs, outputs = problem.outputs, panel = block.first_panel + own_panel;
  const int64_t width = std::min<int64_t>(kPanelWidth, outputs - own_panel * kPanelWidth);

  constexpr int64_t kInputBytes = kPanelWidth * sizeof(Weight);
  const int64_t tile_width = tile_vectors(block.tokens) * kLanes;
  const int64_t passes = ceil_div(block.tokens, kTileRows) * kPanelWidth / tile_width;
  const int64_t lead = passes == 1 ? kStreamAheadBytes : inputs * kInputBytes;
  const Weight* weights = problem.panels + panel * inputs * kPanelWidth;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights) + lead, ceil_div(kInputBytes, passes)};

  for_each_tile(block.tokens, [&](auto height, int64_t first_row) {
    constexpr int kRows = decltype(height)::value, kVectors = tile_vectors(kRows);
    const int64_t token = block.first_token + first_row;
    alignas(kCacheLine) float sums[kRows][kPanelWidth];
    for (int column = 0; column < kPanelWidth; column += kVectors * kLanes) {
      multiply_tile<kRows, kVectors>(problem, token, panel, column, sums[0] + column, prefetcher);
    }
    for (int row = 0; row < kRows; ++row) {
      float* target = problem.result + (token + row) * outputs + own_panel * kPanelWidth;
      if (width == kPanelWidth) {
        for (int lane = 0; lane < kPanelWidth; lane += kLanes) store(target + lane, load(sums[row] + lane));
      } else {
        std::copy_n(sums[row], width, target);
      }
    }
  });
}

// One token is bound by memory, and a core reads two streams a third faster than it reads one.
// That does not hold for bytes, where widening is the limit.
template <typename Weight>
void multiply_two_panels(const Matmul<Weight>& problem, const TokenBlock& block, int64_t own_panel) {
  float* result = problem.result + block.first_token * problem.outputs + own_panel * kPanelWidth;
  Prefetcher unused{};
  multiply_tile<1, 2 * kPanelWidth / kLanes>(problem, block.first_token, block.first_panel + own_panel, 0,
                                             result, unused);
}

template <typename Weight>
void matmul(const Matmul<Weight>& problem) {
  const int64_t panels = ceil_div(problem.outputs, kPanelWidth);
  const int64_t paired_panels = kIsScaled<Weight> ? 0 : problem.outputs / (2 * kPanelWidth) * 2;
  const int64_t token_bytes = std::max<int64_t>(problem.inputs, 1) * sizeof(float);
  const int64_t most = std::max(kMinTokenBlock, kTokenBlockBytes / token_bytes / kTileRows * kTileRows);

  std::vector<TokenBlock> blocks;
  for (int64_t group = 0, token = 0; group < problem.groups; ++group) {
    const int64_t end = token + problem.sizes[group];
    for (int64_t left = ceil_div(end - token, most); left > 0; --left) {
      blocks.push_back({group * panels, token, (end - token) / left});
      token += blocks.back().tokens;
    }
  }
  parallel_for(blocks.size() * panels, [&](int64_t task) {
    const TokenBlock& block = blocks[task / panels];
    const int64_t panel = task % panels;
    if (block.tokens > 1 || panel >= paired_panels) {
      multiply_panel(problem, block, panel);
    } else if (panel % 2 == 0) {
      multiply_two_panels(problem, block, panel);
    }
  });
}
