// Matmuls of 8-bit and 4-bit weights in AVX2's integer arithmetic. Part of avx2.cc.
//
// Each token's inputs are rounded in blocks, which have a scale each. A block's sum is exact, and the blocks'
// sums are scaled and added in order. So a token's result does not depend on the other tokens.
//
// Beside 4-bit weights the inputs have 8 bits. Beside 8-bit weights they have 16: a product of two full bytes
// takes AVX2 as many instructions, since a pair of them can overflow.

// What one token brings to a block of inputs.
template <typename Weight>
struct InputBlock {
  static constexpr int kLength = kIsNibbles<Weight> ? 32 : 128;  // No sum of this many products overflows.
  static constexpr int kStepInputs = kIsNibbles<Weight> ? 8 : 2, kStepWords = kIsNibbles<Weight> ? 2 : 1;

  int32_t words[kLength / kStepInputs][kStepWords];  // Nibbles have a word of even inputs and one of odd.
  float scale;
  int32_t corrections;  // Codes are raised to be unsigned, and sums that start from these two halves undo that.
};

template <typename Weight>
struct IntegerMatmul : Matmul<Weight> {
  int64_t tokens, block_length;
  const InputBlock<Weight>* rounded;  // [blocks, tokens]
};

// What is added to each code. Float4s are doubled first, and ShiftedInt4s are corrected by their zeros.
template <typename Weight>
constexpr int kRaise = std::is_same_v<Weight, Float4s> ? 12 : std::is_same_v<Weight, Int4s> ? 8 : 1;

template <typename Weight>
PODLINE_INLINE void round_block(const float* x, int64_t length, InputBlock<Weight>& block) {
  block.scale = find_scale<int8_t>(x, length) / (kIsNibbles<Weight> ? 1 : 256);
  const float factor = 1 / std::max(block.scale, std::numeric_limits<float>::min());
  __m256i totals{};
  for (int64_t first = 0; first < length; first += kLanes) {
    const __m256i wide = _mm256_cvtps_epi32(load(x + first) * factor);
    const __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    auto* const target = reinterpret_cast<__m128i*>(block.words[first / block.kStepInputs]);
    if constexpr (kIsNibbles<Weight>) {
      _mm_storel_epi64(target, _mm_shuffle_epi8(narrow, _mm_set1_epi64x(0x0e0a06020c080400)));
      totals = _mm256_add_epi32(totals, wide);
    } else {
      _mm_storeu_si128(target, narrow);
    }
  }
  // The first half of a lane sums four inputs of every eight, and the second half the others.
  for (int round = 0; round < 2; ++round) totals = _mm256_hadd_epi32(totals, totals);
  const Words halves = Words(totals) * -kRaise<Weight>;
  block.corrections = (halves[0] & 0xffff) | halves[4] << 16;
}

// One step of weights for sixteen outputs, as the operands of `add_products`.
template <typename Weight>
struct Step {
  __m256i vectors[InputBlock<Weight>::kStepWords][2];

  Step() = default;

  PODLINE_INLINE explicit Step(const Weight* source) {
    if constexpr (kIsNibbles<Weight>) {
      const __m256i low = _mm256_set1_epi8(15);
      const __m256i float4s = _mm256_broadcastsi128_si256(
          _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0));
      PODLINE_UNROLL
      for (int v = 0; v < 2; ++v) {
        __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source) + v);
        if constexpr (!std::is_same_v<Weight, Float4s>) words ^= _mm256_set1_epi8(char(0x88));
        PODLINE_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const __m256i codes = (odd ? _mm256_srli_epi16(words, 4) : words) & low;
          vectors[odd][v] = std::is_same_v<Weight, Float4s> ? _mm256_shuffle_epi8(float4s, codes) : codes;
        }
      }
    } else {
      const auto* rows = reinterpret_cast<const __m128i*>(source);
      const __m256i first = _mm256_cvtepi8_epi16(_mm_loadu_si128(rows));
      const __m256i second = _mm256_cvtepi8_epi16(_mm_loadu_si128(rows + kPanelWidth / sizeof *rows));
      // This swaps the middle two of every four quarters of outputs, which `scale_outputs` undoes.
      vectors[0][0] = _mm256_unpacklo_epi16(first, second);
      vectors[0][1] = _mm256_unpackhi_epi16(first, second);
    }
  }
};

// Sums of nibbles have two 16-bit halves for each output. They may wrap on the way, but what they come to fits.
using Shorts = uint16_t __attribute__((vector_size(sizeof(Ints))));
template <typename Weight>
using Sums = std::conditional_t<kIsNibbles<Weight>, Shorts, Ints>;

// Given intrinsics, GCC regroups the additions and runs out of registers.
template <typename Weight>
PODLINE_INLINE Sums<Weight> add_products(Sums<Weight> sums, __m256i weights, __m256i x) {
  __m256i spare;
  if constexpr (kIsNibbles<Weight>) {
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sums), "=&x"(spare) : "x"(weights), "x"(x));
  } else {
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(spare) : "x"(weights), "x"(x));
  }
  return sums;
}

// The scales and zeros that a vector of 4-bit outputs has in one block.
template <typename Weight>
struct RunScales {
  Floats scales;
  Shorts raises;

  RunScales() = default;

  PODLINE_INLINE RunScales(const Matmul<Weight>& problem, int64_t index) {
    if constexpr (kIsNibbles<Weight>) scales = load_scales(problem, index);
    if constexpr (std::is_same_v<Weight, Float4s>) scales *= 0.5f;
    if constexpr (std::is_same_v<Weight, ShiftedInt4s>) {
      const auto* zeros = reinterpret_cast<const __m128i*>(problem.zeros + index);
      raises = Shorts((Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(zeros))) + 8) * 0x10001);
    }
  }
};

// Adds one block's products to kRows rows of sums. `step_at(step, pair)` gives the weights of two vectors,
// and `scales_at(vector)` the RunScales of one.
template <int kRows, int kPairs, typename Weight, typename StepAt, typename ScalesAt>
PODLINE_INLINE void add_block(const InputBlock<Weight>* x, int64_t steps, const StepAt& step_at,
                              const ScalesAt& scales_at, float* result) {
  Sums<Weight> sums[kRows][2 * kPairs];
  PODLINE_UNROLL
  for (int index = 0; index < kRows * 2 * kPairs; ++index) {
    const int row = index / (2 * kPairs), v = index % (2 * kPairs);
    sums[row][v] = Sums<Weight>(_mm256_set1_epi32(kIsNibbles<Weight> ? x[row].corrections : 0));
    if constexpr (std::is_same_v<Weight, ShiftedInt4s>) sums[row][v] *= scales_at(v).raises;
  }
  PODLINE_PRAGMA(GCC unroll 4)
  for (int64_t step = 0; step < steps; ++step) {
    PODLINE_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Step<Weight>& weights = step_at(step, pair);
      PODLINE_UNROLL
      for (int index = 0; index < InputBlock<Weight>::kStepWords * kRows; ++index) {
        const int word = index / kRows, row = index % kRows;
        const __m256i inputs = _mm256_set1_epi32(x[row].words[step][word]);
        Sums<Weight>* const own = sums[row] + 2 * pair;
        own[0] = add_products<Weight>(own[0], weights.vectors[word][0], inputs);
        own[1] = add_products<Weight>(own[1], weights.vectors[word][1], inputs);
      }
    }
  }
  PODLINE_UNROLL
  for (int index = 0; index < kRows * 2 * kPairs; ++index) {
    const int row = index / (2 * kPairs), v = index % (2 * kPairs);
    Floats total, scales = splat(x[row].scale);
    if constexpr (kIsNibbles<Weight>) {
      total = _mm256_cvtepi32_ps(_mm256_madd_epi16(__m256i(sums[row][v]), _mm256_set1_epi16(1)));
      scales *= scales_at(v).scales;
    } else {
      total = __builtin_convertvector(sums[row][v], Floats);
    }
    float* const target = result + row * kPanelWidth + v * kLanes;
    store(target, multiply_add(total, scales, load(target)));
  }
}

// An 8-bit weight has one scale for each output, so that comes last.
template <typename Weight>
PODLINE_INLINE void scale_outputs(const Matmul<Weight>& problem, int64_t panel, int64_t rows, float* sums) {
  for (int64_t first = 0; !kIsNibbles<Weight> && first < rows * kPanelWidth; first += 2 * kLanes) {
    const float* scales = static_cast<const float*>(problem.scales) + panel * kPanelWidth + first % kPanelWidth;
    const Floats a = load(sums + first), b = load(sums + first + kLanes);
    store(sums + first, _mm256_permute2f128_ps(a, b, 0x20) * load(scales));
    store(sums + first + kLanes, _mm256_permute2f128_ps(a, b, 0x31) * load(scales + kLanes));
  }
}

// Calls `body(x, steps, weights, first_scale)` for each block of a panel, in order.
template <typename Weight, typename Body>
PODLINE_INLINE void for_each_block(const IntegerMatmul<Weight>& problem, int64_t token, int64_t panel,
                                   const Body& body) {
  using Block = InputBlock<Weight>;
  const int64_t run = problem.inputs / problem.blocks, length = problem.block_length;
  const Weight* weights = problem.panels + panel * (problem.inputs / kPacking<Weight>) * kPanelWidth;
  const Block* x = problem.rounded + token;
  for (int64_t index = panel * problem.blocks; index < (panel + 1) * problem.blocks; ++index) {
    for (int64_t left = run; left > 0; left -= length, x += problem.tokens) {
      const int64_t inputs = std::min(left, length);
      if (kIsNibbles<Weight> && inputs == Block::kLength) {  // The usual case is unrolled whole.
        body(x, std::integral_constant<int, Block::kLength / Block::kStepInputs>{}, weights, index * kPanelWidth);
      } else {
        body(x, inputs / Block::kStepInputs, weights, index * kPanelWidth);
      }
      weights += inputs / kPacking<Weight> * kPanelWidth;
    }
  }
}

template <typename Weight>
constexpr int kStepSize = InputBlock<Weight>::kStepInputs / kPacking<Weight> * kPanelWidth;  // in Weights

// The driver's two ways to multiply: see matmul.h. For several tokens, each block is unpacked only once.
template <typename Weight>
PODLINE_OUTLINE void multiply_panel(const IntegerMatmul<Weight>& problem, const TokenBlock& block, int64_t panel,
                                    int64_t next_panel, int64_t, float* sums) {
  using Block = InputBlock<Weight>;
  constexpr int kRows = 4, kPairs = kPanelWidth / (2 * kLanes);
  const int64_t tokens = block.tokens, to_next_scales = (next_panel - panel) * problem.blocks * kPanelWidth;
  const int64_t pace = ceil_div(kStepSize<Weight> * sizeof(Weight), kPairs * ceil_div(tokens, kRows));
  auto ahead = uintptr_t(problem.panels) + next_panel * problem.inputs / kPacking<Weight> * kPanelWidth * sizeof(Weight);

  std::fill_n(sums, tokens * kPanelWidth, 0.0f);
  for_each_block(problem, block.first_token, panel,
                 [&](const Block* x, auto steps, const Weight* weights, int64_t first_scale) PODLINE_FLAT {
    prefetch_scales(problem, first_scale + to_next_scales);
    for (int column = 0; column < kPanelWidth; column += 2 * kLanes) {
      Step<Weight> unpacked[Block::kLength / Block::kStepInputs];
      for (int64_t step = 0; step < steps; ++step) {
        unpacked[step] = Step(weights + step * kStepSize<Weight> + column);
      }
      const RunScales<Weight> scales[] = {{problem, first_scale + column}, {problem, first_scale + column + kLanes}};
      const auto step_at = [&](int64_t step, int) PODLINE_FLAT -> const Step<Weight>& {
        __builtin_prefetch(reinterpret_cast<const char*>(ahead += pace));
        return unpacked[step];
      };
      const auto add_tile = [&](auto height, int64_t row) PODLINE_FLAT {
        const auto scales_at = [&](int v) PODLINE_FLAT { return scales[v]; };
        add_block<decltype(height)::value, 1>(x + row, steps, step_at, scales_at, sums + row * kPanelWidth + column);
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
  constexpr int kPairs = kPanelWidth / (2 * kLanes), kAhead = 1024 / sizeof(Weight);
  const int64_t stride = gap * problem.inputs / kPacking<Weight> * kPanelWidth;
  const int64_t scale_stride = gap * problem.blocks * kPanelWidth;
  const bool once = reads_past_cache();

  std::fill_n(sums, kPanels * kPanelWidth, 0.0f);
  for_each_block(problem, token, panel,
                 [&](const auto* x, auto steps, const Weight* weights, int64_t first_scale) PODLINE_FLAT {
    const auto step_at = [&](int64_t step, int pair) PODLINE_FLAT {
      const Weight* source = weights + step * kStepSize<Weight> + pair / kPairs * stride;
      if (pair % kPairs == 0) prefetch_stream<kStepSize<Weight>>(source + kAhead, once);
      return Step(source + pair % kPairs * 2 * kLanes);
    };
    const auto scales_at = [&](int v) PODLINE_FLAT {
      const int64_t index = first_scale + v / (2 * kPairs) * scale_stride + v % (2 * kPairs) * kLanes;
      if (v % (2 * kPairs) == 0) prefetch_scales(problem, index + 8 * kPanelWidth);
      return RunScales(problem, index);
    };
    add_block<1, kPanels * kPairs>(x, steps, step_at, scales_at, sums);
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
  using Block = InputBlock<Weight>;
  const int64_t inputs = given.inputs, tokens = std::accumulate(given.sizes, given.sizes + given.groups, 0);
  // No block reaches across two of the weights' scales.
  const int64_t length = kIsNibbles<Weight> ? std::gcd(inputs / given.blocks, Block::kLength) : Block::kLength;
  thread_local std::vector<Block> room;
  room.resize(std::max<size_t>(room.size(), tokens * ceil_div(inputs, length)));
  Block* const rounded = room.data();

  for_each_token(tokens, inputs, [&](int64_t token) {
    const float* x = given.x + token * inputs;
    if (given.fusion.norm_gains) x = normalize_token(x, inputs, given.fusion, scratch(inputs));
    Block* block = rounded + token;
    for (int64_t first = 0; first < inputs; first += length, block += tokens) {
      round_block(x + first, std::min(length, inputs - first), *block);
    }
  });
  multiply_groups(IntegerMatmul<Weight>{given, tokens, length, rounded});
}

constexpr IntegerKernels kIntegerKernels{integer_matmul<int8_t>, integer_matmul<Int4s>,
                                         integer_matmul<ShiftedInt4s>, integer_matmul<Float4s>};
