// A tile of a matmul whose weights have four bits. Part of generic.h.

// The `place`th weight of each word.
template <typename Weight>
PODLINE_INLINE Floats decode(Words words, int place) {
  constexpr bool kIsFloat = std::is_same_v<Weight, Float4s>;
#ifdef PODLINE_HAS_LOOK_UP
  return look_up(kIsFloat ? Floats{0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6}
                          : Floats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1},
                 Floats(words >> 4 * place));
#else
  const Words top = words << (28 - 4 * place);
  if constexpr (!kIsFloat) return __builtin_convertvector(Ints(top) >> 28, Floats);
  // The two subnormals are first read as if they had a leading one.
  const Floats normal = Floats((top >> 6 & 7 << 22) + (126 << 23));
  const Floats subnormal = 2 * normal - 1;
  return Floats(Words(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
#endif
}

template <typename Weight>
PODLINE_INLINE Floats load_scales(const Matmul<Weight>& problem, int64_t index) {
  if constexpr (std::is_same_v<Weight, Float4s>) {
    const auto* bytes = static_cast<const Float8E4M3*>(problem.scales) + index;
    if (!problem.scales_are_exponents) return load(bytes) * kLoadFactor<Float8E4M3>;
    return Floats(__builtin_convertvector(load_sign_extended(bytes) & 0xff, Words) << 23);
  } else {
    Halves halves;
    std::memcpy(&halves, static_cast<const uint16_t*>(problem.scales) + index, sizeof halves);
    return widen(halves);
  }
}

template <typename Weight>
PODLINE_INLINE void prefetch_scales(const Matmul<Weight>& problem, int64_t index) {
  constexpr int kSize = std::is_same_v<Weight, Float4s> ? 1 : 2;
  if (kIsNibbles<Weight>) __builtin_prefetch(static_cast<const char*>(problem.scales) + index * kSize);
}

// Like `multiply_tile`. One token may have the vectors of several panels, which are `gap` apart.
template <int kRows, int kVectors, typename Weight>
PODLINE_OUTLINE void multiply_nibbles(const Matmul<Weight>& problem, int64_t token, int64_t panel, int column,
                                      float* result, Prefetcher& prefetcher, int64_t gap = 0) {
  constexpr int kInPanel = std::min(kVectors, kPanelWidth / kLanes);
  constexpr bool kHasZeros = std::is_same_v<Weight, ShiftedInt4s>;
  const int64_t inputs = problem.inputs, blocks = problem.blocks, run = inputs / blocks;
  const int64_t word_rows = inputs / kPacking<Weight>;
  const float* x = problem.x + token * inputs;
  const Weight* weights = problem.panels + panel * word_rows * kPanelWidth + column;
  auto [ahead, step] = prefetcher;
  const auto offset = [gap](int v, int64_t rows) {
    return v / kInPanel * gap * rows * kPanelWidth + v % kInPanel * kLanes;
  };

  Tile<kRows, kVectors>{}.write(result, kPanelWidth);
  for (int64_t block = panel * blocks; block < (panel + 1) * blocks; ++block) {
    const int64_t first_scale = block * kPanelWidth + column;
    Floats zeros[kVectors], scales[kVectors];
    if constexpr (kHasZeros) {
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) zeros[v] = load(problem.zeros + first_scale + offset(v, blocks));
    }
    Tile<kRows, kVectors> tile;
    for (const float* end = x + run; x != end; x += kPacking<Weight>, weights += kPanelWidth, ahead += step) {
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; v += kInPanel) {
        prefetch<kInPanel * kLanes>(reinterpret_cast<Weight*>(ahead) + offset(v, word_rows));
      }
      PODLINE_UNROLL
      for (int place = 0; place < kPacking<Weight>; ++place) {
        Floats vectors[kVectors];
        PODLINE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Words words;
          std::memcpy(&words, weights + offset(v, word_rows), sizeof words);
          vectors[v] = decode<Weight>(words, place);
          if constexpr (kHasZeros) vectors[v] -= zeros[v];
        }
        tile.accumulate(x + place, inputs, vectors);
      }
    }
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; ++v) scales[v] = load_scales(problem, first_scale + offset(v, blocks));
    tile.add_scaled_to(result, kPanelWidth, scales);
  }
  prefetcher.address = ahead;
}
