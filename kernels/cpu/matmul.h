// x times packed weights. Part of generic.h.
//
// Every output is one chain of multiply-adds in the order of the inputs, whatever the tile's shape.
// That is why a token's result does not depend on the other tokens.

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

template <int kRows, int kVectors, typename Weight>
PODLINE_OUTLINE void multiply_tile(const float* x, const Weight* weights, int64_t inputs, float* result,
                                   Prefetcher& prefetcher) {
  Tile<kRows, kVectors> tile;
  auto [ahead, step] = prefetcher;
  PODLINE_PRAGMA(GCC unroll 2)
  for (int64_t input = 0; input < inputs; ++input, ahead += step) {
    prefetch<kVectors * kLanes>(reinterpret_cast<const Weight*>(ahead));
    Floats vectors[kVectors];
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; v += 2) load_pair(weights + input * kPanelWidth + v * kLanes, vectors + v);
    tile.accumulate(x + input, inputs, vectors);
  }
  prefetcher.address = ahead;
  tile.template restore_order<Weight>();
  tile.write(result, kPanelWidth);
}

template <typename Weight>
void multiply_panel(const Matmul<Weight>& problem, int64_t panel, int64_t first_token, int64_t tokens) {
  const int64_t inputs = problem.inputs, outputs = problem.outputs;
  const Weight* weights = problem.panels + panel * inputs * kPanelWidth;
  const int64_t width = std::min<int64_t>(kPanelWidth, outputs - panel * kPanelWidth);

  constexpr int64_t kInputBytes = kPanelWidth * sizeof(Weight);
  const int64_t passes = ceil_div(tokens, kTileRows) * kPanelWidth / (tile_vectors(tokens) * kLanes);
  const int64_t lead = passes == 1 ? kStreamAheadBytes : inputs * kInputBytes;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights) + lead, ceil_div(kInputBytes, passes)};

  for_each_tile(tokens, [&](auto height, int64_t first_row) {
    constexpr int kRows = decltype(height)::value, kVectors = tile_vectors(kRows);
    const int64_t token = first_token + first_row;
    alignas(kCacheLine) float sums[kRows][kPanelWidth];
    for (int column = 0; column < kPanelWidth; column += kVectors * kLanes) {
      multiply_tile<kRows, kVectors>(problem.x + token * inputs, weights + column, inputs, sums[0] + column,
                                     prefetcher);
    }
    for (int row = 0; row < kRows; ++row) {
      float* target = problem.result + (token + row) * outputs + panel * kPanelWidth;
      if (width == kPanelWidth) {
        for (int lane = 0; lane < kPanelWidth; lane += kLanes) store(target + lane, load(sums[row] + lane));
      } else {
        std::copy_n(sums[row], width, target);
      }
    }
  });
}

// One token is bound by memory, and a core reads two streams a third faster than it reads one.
template <typename Weight>
void multiply_one_token(const Matmul<Weight>& problem, int64_t first_panel) {
  constexpr int kVectors = kPanelWidth / kLanes;
  const int64_t panel_size = problem.inputs * kPanelWidth;
  const Weight* weights = problem.panels + first_panel * panel_size;
  Tile<1, 2 * kVectors> tile;
  for (int64_t input = 0; input < problem.inputs; ++input, weights += kPanelWidth) {
    Floats vectors[2 * kVectors];
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      load_pair(weights + v * kLanes, vectors + v);
      load_pair(weights + panel_size + v * kLanes, vectors + kVectors + v);
    }
    tile.accumulate(problem.x + input, 0, vectors);
  }
  tile.template restore_order<Weight>();
  tile.write(problem.result + first_panel * kPanelWidth, 0);
}

template <typename Weight>
void matmul(const Matmul<Weight>& problem) {
  const int64_t panels = ceil_div(problem.outputs, kPanelWidth);
  if (problem.tokens == 1) {
    const int64_t pairs = problem.outputs / (2 * kPanelWidth);
    return parallel_for(panels - pairs, [&](int64_t task) {
      task < pairs ? multiply_one_token(problem, 2 * task) : multiply_panel(problem, pairs + task, 0, 1);
    });
  }

  const int64_t token_bytes = std::max<int64_t>(problem.inputs, 1) * sizeof(float);
  const int64_t block = std::max(kMinTokenBlock, kTokenBlockBytes / token_bytes / kTileRows * kTileRows);
  const int64_t blocks = ceil_div(problem.tokens, block);
  parallel_for(blocks * panels, [&](int64_t task) {
    const int64_t first = problem.tokens * (task / panels) / blocks;
    const int64_t end = problem.tokens * (task / panels + 1) / blocks;
    multiply_panel(problem, task % panels, first, end - first);
  });
}
