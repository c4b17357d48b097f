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

// A word of two BFloat16 splits into floats with one instruction each. The price is that a pair of
// vectors holds the even and the odd outputs, which `restore_order` undoes.
PODLINE_INLINE void load_pair(const BFloat16* source, Floats* pair) {
  Words words;
  std::memcpy(&words, source, sizeof words);
  pair[0] = Floats(words << 16);
  pair[1] = Floats(words & 0xffff0000);
}

PODLINE_INLINE void load_pair(const float* source, Floats* pair) {
  pair[0] = load(source);
  pair[1] = load(source + kLanes);
}

template <int kRows, int kVectors>
PODLINE_INLINE void restore_order(Tile<kRows, kVectors>& tile) {
  PODLINE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Floats even = tile.sums[row][v], odd = tile.sums[row][v + 1];
      tile.sums[row][v] = interleave<0>(even, odd, Lanes{});
      tile.sums[row][v + 1] = interleave<kLanes / 2>(even, odd, Lanes{});
    }
  }
}

template <int kRows, int kVectors, typename Weight>
__attribute__((noinline)) void multiply_tile(const float* x, const Weight* weights, int64_t inputs,
                                             float* result, Prefetcher& prefetcher) {
  Tile<kRows, kVectors> tile;
  auto [ahead, step] = prefetcher;
  PODLINE_PRAGMA(GCC unroll 2)
  for (int64_t input = 0; input < inputs; ++input, ahead += step) {
    PODLINE_UNROLL
    for (size_t line = 0; line < kVectors * kLanes * sizeof(Weight); line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
    Floats vectors[kVectors];
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; v += 2) load_pair(weights + input * kPanelWidth + v * kLanes, vectors + v);
    tile.accumulate(x + input, inputs, vectors);
  }
  prefetcher.address = ahead;
  if constexpr (std::is_same_v<Weight, BFloat16>) restore_order(tile);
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
        for (int column = 0; column < kPanelWidth; column += kLanes) store(target + column, load(sums[row] + column));
      } else {
        std::copy_n(sums[row], width, target);
      }
    }
  });
}

template <typename Weight>
void matmul(const Matmul<Weight>& problem) {
  const int64_t token_bytes = std::max<int64_t>(problem.inputs, 1) * sizeof(float);
  const int64_t block = std::max(kMinTokenBlock, kTokenBlockBytes / token_bytes / kTileRows * kTileRows);
  const int64_t blocks = ceil_div(problem.tokens, block);
  const int64_t panels = ceil_div(problem.outputs, kPanelWidth);
  parallel_for(blocks * panels, [&](int64_t task) {
    const int64_t first = problem.tokens * (task / panels) / blocks;
    const int64_t end = problem.tokens * (task / panels + 1) / blocks;
    multiply_panel(problem, task % panels, first, end - first);
  });
}
