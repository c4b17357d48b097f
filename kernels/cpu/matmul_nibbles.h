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

// Those of one vector of outputs, from a run's header.
template <typename Weight>
PODLINE_INLINE Floats load_scales(const Matmul<Weight>& problem, const Weight* header, int column) {
  if constexpr (std::is_same_v<Weight, Float4s>) {
    const auto* bytes = reinterpret_cast<const Float8E4M3*>(header) + column;
    if (!problem.scales_are_exponents) return load(bytes) * kLoadFactor<Float8E4M3>;
    return Floats(__builtin_convertvector(load_sign_extended(bytes) & 0xff, Words) << 23);
  } else {
    Halves halves;
    std::memcpy(&halves, reinterpret_cast<const uint16_t*>(header) + column, sizeof halves);
    return widen(halves);
  }
}

PODLINE_INLINE const int8_t* zeros_of(const ShiftedInt4s* header) {
  return reinterpret_cast<const int8_t*>(header + kHeader<Int4s>);
}

// Like `multiply_tile`. One token may have the vectors of several panels, which are `gap` apart.
template <int kRows, int kVectors, typename Weight>
PODLINE_OUTLINE void multiply_nibbles(const Matmul<Weight>& problem, int64_t token, int64_t panel, int column,
                                      float* result, Prefetcher& prefetcher, int64_t gap = 0) {
  constexpr int kInPanel = std::min(kVectors, kPanelWidth / kLanes);
  constexpr bool kHasZeros = std::is_same_v<Weight, ShiftedInt4s>;
  const int64_t inputs = problem.inputs, run = inputs / problem.blocks, stride = gap * problem.panel_size();
  const float* x = problem.x + token * inputs;
  const Weight* weights = problem.panels + panel * problem.panel_size();
  auto [ahead, step] = prefetcher;
  const auto panel_of = [stride](int v) { return v / kInPanel * stride; };
  const auto column_of = [column](int v) { return column + v % kInPanel * kLanes; };

  Tile<kRows, kVectors>{}.write(result, kPanelWidth);
  for (int64_t block = 0; block < problem.blocks; ++block) {
    const Weight* const header = weights;
    weights += kHeader<Weight>, ahead += step * kHeader<Weight> / kPanelWidth;
    Floats zeros[kVectors], scales[kVectors];
    if constexpr (kHasZeros) {
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) zeros[v] = load(zeros_of(header + panel_of(v)) + column_of(v));
    }
    Tile<kRows, kVectors> tile;
    for (const float* end = x + run; x != end; x += kPacking<Weight>, weights += kPanelWidth, ahead += step) {
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; v += kInPanel) {
        prefetch<kInPanel * kLanes>(reinterpret_cast<Weight*>(ahead) + panel_of(v));
      }
      PODLINE_UNROLL
      for (int place = 0; place < kPacking<Weight>; ++place) {
        Floats vectors[kVectors];
        PODLINE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Words words;
          std::memcpy(&words, weights + panel_of(v) + column_of(v), sizeof words);
          vectors[v] = decode<Weight>(words, place);
          if constexpr (kHasZeros) vectors[v] -= zeros[v];
        }
        tile.accumulate(x + place, inputs, vectors);
      }
    }
    PODLINE_UNROLL
    for (int v = 0; v < kVectors; ++v) scales[v] = load_scales(problem, header + panel_of(v), column_of(v));
    tile.add_scaled_to(result, kPanelWidth, scales);
  }
  prefetcher.address = ahead;
}
