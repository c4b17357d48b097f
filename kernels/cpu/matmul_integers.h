// Matmuls of 8-bit and 4-bit weights in AVX2's integer arithmetic. Part of avx2.cc.
//
// Each token's inputs are rounded to 8 bits in blocks, which have a scale each. A block's sum is exact, and the
// blocks' sums are scaled and added in order. So a token's result does not depend on the other tokens.
//
// An output sums a block in two halves of 16 bits: one for the first four of every eight inputs, and one for the
// others. The halves may wrap on the way, but what they come to fits.

constexpr int kBlockLength = 32, kStepInputs = 8, kBlockSteps = kBlockLength / kStepInputs;
using Shorts = uint16_t __attribute__((vector_size(sizeof(Ints))));

// What one token brings to a block of inputs.
struct InputBlock {
  int32_t words[kBlockSteps][2];  // A step has a word of its even inputs, and one of its odd.
  float scale;
  int32_t corrections;  // Codes are raised to be unsigned, and sums that start from these two halves undo that.
};

template <typename Weight>
struct IntegerMatmul : Matmul<Weight> {
  int64_t tokens, block_length;
  const InputBlock* rounded;  // [blocks, tokens]
};

// What is added to each code. Float4s are doubled first, and ShiftedInt4s are corrected by their zeros.
template <typename Weight>
constexpr int kRaise = !kIsNibbles<Weight>               ? 128
                       : std::is_same_v<Weight, Float4s> ? 12
                       : std::is_same_v<Weight, Int4s>   ? 8
                                                         : 1;

// Of two magnitudes. Compared as integers, NaN is the largest, so it reaches the scale.
PODLINE_INLINE Floats larger(Floats a, Floats b) { return Ints(a) > Ints(b) ? a : b; }

// Products with nibbles fit anyway. With bytes they fit if the two inputs that one instruction adds come to at
// most 128, and a half's sixteen to 255. Rounding may add a half to each.
template <typename Weight>
PODLINE_INLINE float find_block_scale(const float* x, int64_t length) {
  Floats peaks = splat(127 * std::numeric_limits<float>::min()), halves{};
  for (int64_t first = 0; first < length; first += kLanes) {
    Floats sizes = Floats(Words(load(x + first)) & 0x7fffffff);
    if constexpr (!kIsNibbles<Weight>) halves += sizes += swap_lanes<2>(sizes, Lanes{});
    peaks = larger(peaks, sizes);
  }
  peaks = larger(peaks, (halves + swap_lanes<1>(halves, Lanes{})) * (127.0f / 247));
  peaks = larger(peaks, swap_lanes<4>(peaks, Lanes{}));
  peaks = larger(peaks, swap_lanes<2>(peaks, Lanes{}));
  return larger(peaks, swap_lanes<1>(peaks, Lanes{}))[0] / 127;
}

template <typename Weight>
PODLINE_INLINE void round_block(const float* x, int64_t length, InputBlock& block) {
  block.scale = find_block_scale<Weight>(x, length);
  const float factor = 1 / block.scale;
  __m256i totals{};
  for (int64_t step = 0; step < length / kStepInputs; ++step) {
    const __m256i wide = _mm256_cvtps_epi32(load(x + step * kStepInputs) * factor);
    const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    const __m128i words = _mm_shuffle_epi8(narrow, _mm_set1_epi64x(0x0e0a06020c080400));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(block.words[step]), words);
    totals = _mm256_add_epi32(totals, wide);
  }
  for (int round = 0; round < 2; ++round) totals = _mm256_hadd_epi32(totals, totals);
  const Words halves = Words(totals) * -kRaise<Weight>;
  block.corrections = (halves[0] & 0xffff) | halves[4] << 16;
}

// The codes that meet one word of a step's inputs, for the `pair`th two of a panel's four vectors.
struct Codes {
  __m256i vectors[2];

  Codes() = default;

  template <typename Weight>
  PODLINE_INLINE Codes(const Weight* step, int odd, int pair) {
    const auto read = [step](int index) PODLINE_FLAT {
      return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(step) + index);
    };
    if constexpr (kIsNibbles<Weight>) {
      const __m256i float4s = _mm256_broadcastsi128_si256(
          _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
      PODLINE_UNROLL
      for (int v = 0; v < 2; ++v) {
        __m256i words = read(2 * pair + v);
        if constexpr (!std::is_same_v<Weight, Float4s>) words ^= _mm256_set1_epi8(char(0x88));
        const __m256i codes = (odd ? _mm256_srli_epi16(words, 4) : words) & _mm256_set1_epi8(15);
        vectors[v] = std::is_same_v<Weight, Float4s> ? _mm256_shuffle_epi8(float4s, codes) : codes;
      }
    } else {
      // Each vector gets four outputs from each half of the panel, which `scale_outputs` undoes.
      const auto interleaved = [&](int input) PODLINE_FLAT {
        const __m256i a = read(input), b = read(input + 2);
        return (pair ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b)) ^ _mm256_set1_epi8(char(0x80));
      };
      const __m256i first = interleaved(odd), second = interleaved(odd + 4);
      vectors[0] = _mm256_unpacklo_epi16(first, second);
      vectors[1] = _mm256_unpackhi_epi16(first, second);
    }
  }
};

// Given intrinsics, GCC regroups the additions and runs out of registers.
PODLINE_INLINE Shorts add_products(Shorts sums, __m256i codes, __m256i x) {
  __m256i spare;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sums), "=&x"(spare) : "x"(codes), "x"(x));
  return sums;
}

// The scales and zeros that a vector of 4-bit outputs has in one block.
template <typename Weight>
struct RunScales {
  Floats scales;
  Shorts raises;

  RunScales() = default;

  PODLINE_INLINE RunScales(const Matmul<Weight>& problem, const Weight* header, int column) {
    if constexpr (kIsNibbles<Weight>) scales = load_scales(problem, header, column);
    if constexpr (std::is_same_v<Weight, Float4s>) scales *= 0.5f;
    if constexpr (std::is_same_v<Weight, ShiftedInt4s>) {
      const auto* zeros = reinterpret_cast<const __m128i*>(zeros_of(header) + column);
      raises = Shorts((Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(zeros))) + 8) * 0x10001);
    }
  }
};

// Adds one block's products to kRows rows of sums. `codes_at(step, odd, pair)` gives the Codes of two vectors,
// and `scales_at(vector)` the RunScales of one.
template <int kRows, int kPairs, typename Weight, typename CodesAt, typename ScalesAt>
PODLINE_INLINE void add_block(const InputBlock* x, int64_t steps, const CodesAt& codes_at,
                              const ScalesAt& scales_at, float* result) {
  Shorts sums[kRows][2 * kPairs];
  PODLINE_UNROLL
  for (int index = 0; index < kRows * 2 * kPairs; ++index) {
    const int row = index / (2 * kPairs), v = index % (2 * kPairs);
    sums[row][v] = Shorts(_mm256_set1_epi32(x[row].corrections));
    if constexpr (std::is_same_v<Weight, ShiftedInt4s>) sums[row][v] *= scales_at(v).raises;
  }
  PODLINE_PRAGMA(GCC unroll 4)
  for (int64_t step = 0; step < steps; ++step) {
    PODLINE_UNROLL
    for (int part = 0; part < 2 * kPairs; ++part) {
      const int pair = part / 2, odd = part % 2;
      const Codes& codes = codes_at(step, odd, pair);
      PODLINE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const __m256i inputs = _mm256_set1_epi32(x[row].words[step][odd]);
        Shorts* const own = sums[row] + 2 * pair;
        own[0] = add_products(own[0], codes.vectors[0], inputs);
        own[1] = add_products(own[1], codes.vectors[1], inputs);
      }
    }
  }
  PODLINE_UNROLL
  for (int index = 0; index < kRows * 2 * kPairs; ++index) {
    const int row = index / (2 * kPairs), v = index % (2 * kPairs);
    const Floats total = _mm256_cvtepi32_ps(_mm256_madd_epi16(__m256i(sums[row][v]), _mm256_set1_epi16(1)));
    Floats scales = splat(x[row].scale);
    if constexpr (kIsNibbles<Weight>) scales *= scales_at(v).scales;
    float* const target = result + row * kPanelWidth + v * kLanes;
    store(target, multiply_add(total, scales, load(target)));
  }
}

// An 8-bit weight has one scale for each output, so that comes last.
template <typename Weight>
PODLINE_INLINE void scale_outputs(const Matmul<Weight>& problem, int64_t panel, int64_t rows, float* sums) {
  for (float* row = sums; !kIsNibbles<Weight> && row < sums + rows * kPanelWidth; row += kPanelWidth) {
    const float* scales = problem.scales + panel * kPanelWidth;
    const Floats a = load(row), b = load(row + kLanes), c = load(row + 2 * kLanes), d = load(row + 3 * kLanes);
    const Floats ordered[] = {_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(c, d, 0x20),
                              _mm256_permute2f128_ps(a, b, 0x31), _mm256_permute2f128_ps(c, d, 0x31)};
    PODLINE_UNROLL
    for (int v = 0; v < 4; ++v) store(row + v * kLanes, ordered[v] * load(scales + v * kLanes));
  }
}

// Calls `body(x, steps, weights, header)` for each block of a panel, in order.
template <typename Weight, typename Body>
PODLINE_INLINE void for_each_block(const IntegerMatmul<Weight>& problem, int64_t token, int64_t panel,
                                   const Body& body) {
  const int64_t run = problem.inputs / problem.blocks, length = problem.block_length;
  const Weight* weights = problem.panels + panel * problem.panel_size();
  const InputBlock* x = problem.rounded + token;
  for (int64_t index = 0; index < problem.blocks; ++index) {
    const Weight* const header = std::exchange(weights, weights + kHeader<Weight>);
    for (int64_t left = run; left > 0; left -= length, x += problem.tokens) {
      const int64_t inputs = std::min(left, length);
      if (inputs == kBlockLength) {  // The usual case is unrolled whole.
        body(x, std::integral_constant<int, kBlockSteps>{}, weights, header);
      } else {
        body(x, inputs / kStepInputs, weights, header);
      }
      weights += inputs / kPacking<Weight> * kPanelWidth;
    }
  }
}

template <typename Weight>
constexpr int kStepSize = kStepInputs / kPacking<Weight> * kPanelWidth;  // in Weights
constexpr int kPanelPairs = kPanelWidth / (2 * kLanes);

// The driver's two ways to multiply: see matmul.h. For several tokens, each block is unpacked only once.
template <typename Weight>
PODLINE_OUTLINE void multiply_panel(const IntegerMatmul<Weight>& problem, const TokenBlock& block, int64_t panel,
                                    int64_t next_panel, int64_t, float* sums) {
  constexpr int kRows = 4;
  const int64_t tokens = block.tokens, to_next = (next_panel - panel) * problem.panel_size();

  std::fill_n(sums, tokens * kPanelWidth, 0.0f);
  for_each_block(problem, block.first_token, panel,
                 [&](const InputBlock* x, auto steps, const Weight* weights, const Weight* header) PODLINE_FLAT {
    prefetch<kHeader<Weight>>(header + to_next);
    PODLINE_UNROLL
    for (int pair = 0; pair < kPanelPairs; ++pair) {
      constexpr int kShare = kBlockSteps * kStepSize<Weight> / kPanelPairs;
      prefetch<kShare>(weights + to_next + pair * kShare);
      Codes unpacked[kBlockSteps][2];
      for (int64_t step = 0; step < steps; ++step) {
        for (int odd : {0, 1}) unpacked[step][odd] = Codes(weights + step * kStepSize<Weight>, odd, pair);
      }
      const int column = 2 * pair * kLanes;
      const RunScales<Weight> scales[] = {{problem, header, column}, {problem, header, column + kLanes}};
      const auto codes_at = [&](int64_t step, int odd, int) PODLINE_FLAT -> const Codes& {
        return unpacked[step][odd];
      };
      const auto scales_at = [&](int v) PODLINE_FLAT { return scales[v]; };
      const auto add_tile = [&](auto height, int64_t row) PODLINE_FLAT {
        asm("" : "+m"(unpacked));  // GCC would otherwise copy them out of the loop, with no registers for that.
        float* const result = sums + row * kPanelWidth + column;
        add_block<decltype(height)::value, 1, Weight>(x + row, steps, codes_at, scales_at, result);
      };
      int64_t row = 0;
      for (; row + kRows <= tokens; row += kRows) add_tile(std::integral_constant<int, kRows>{}, row);
      with_height<kRows - 1>(tokens - row, row, add_tile);
    }
  });
  scale_outputs(problem, panel, tokens, sums);
}

template <int kPanels, typename Weight>
PODLINE_OUTLINE void stream(const IntegerMatmul<Weight>& problem, int64_t token, int64_t panel, int64_t gap,
                            float* sums) {
  constexpr int kAhead = 2048 / sizeof(Weight), kShare = kStepSize<Weight> / kPanelPairs;
  const int64_t stride = gap * problem.panel_size();
  const bool once = reads_past_cache();

  std::fill_n(sums, kPanels * kPanelWidth, 0.0f);
  for_each_block(problem, token, panel,
                 [&](const InputBlock* x, auto steps, const Weight* weights, const Weight* header) PODLINE_FLAT {
    for (int each = 0; each < kPanels; ++each, weights += stride, header += stride) {
      prefetch_stream<kHeader<Weight>>(header + kAhead, once);
      const auto codes_at = [&](int64_t step, int odd, int pair) PODLINE_FLAT {
        const Weight* source = weights + step * kStepSize<Weight>;
        if (!odd) prefetch_stream<kShare>(source + kAhead + pair * kShare, once);
        return Codes(source, odd, pair);
      };
      const auto scales_at = [&](int v) PODLINE_FLAT { return RunScales(problem, header, v * kLanes); };
      add_block<1, kPanelPairs, Weight>(x, steps, codes_at, scales_at, sums + each * kPanelWidth);
    }
  });
  for (int each = 0; each < kPanels; ++each) {
    scale_outputs(problem, panel + each * gap, 1, sums + each * kPanelWidth);
  }
}

template <typename Weight>
bool is_memory_bound(const IntegerMatmul<Weight>&, const TokenBlock& block) {
  return block.tokens == 1;
}

template <typename Weight>
void integer_matmul(const Matmul<Weight>& given) {
  const int64_t inputs = given.inputs, tokens = std::accumulate(given.sizes, given.sizes + given.groups, 0);
  // No block reaches across two of the weights' scales.
  const int64_t length = kIsNibbles<Weight> ? std::gcd(inputs / given.blocks, kBlockLength) : kBlockLength;
  thread_local std::vector<InputBlock> room;
  room.resize(std::max<size_t>(room.size(), tokens * ceil_div(inputs, length)));
  InputBlock* const rounded = room.data();

  for_each_token(tokens, inputs, [&](int64_t token) {
    const float* x = given.x + token * inputs;
    if (given.fusion.norm_gains) x = normalize_token(x, inputs, given.fusion, scratch(inputs));
    InputBlock* block = rounded + token;
    for (int64_t first = 0; first < inputs; first += length, block += tokens) {
      round_block<Weight>(x + first, std::min(length, inputs - first), *block);
    }
  });
  multiply_groups(IntegerMatmul<Weight>{given, tokens, length, rounded});
}

constexpr IntegerKernels kIntegerKernels{integer_matmul<int8_t>, integer_matmul<Int4s>,
                                         integer_matmul<ShiftedInt4s>, integer_matmul<Float4s>};
