// Writes new keys and values to their pages. Part of generic.h.
//
// Every conversion rounds to nearest, ties to even, as XLA does. In a page of bytes, each key and each
// value has a scale that takes its largest element to the largest number of the type.

// Fewer new tokens than this are stored sooner than another thread could join in.
constexpr int kMinParallelStore = 4;

template <typename Stored>
constexpr float kLargest = std::is_same_v<Stored, int8_t>       ? 127
                           : std::is_same_v<Stored, Float8E4M3> ? 448
                                                                : 57344;

// Each `narrow` leaves the bits of a stored element at the low end of every lane.
PODLINE_INLINE Words narrow(Floats vector, float*) { return Words(vector); }

PODLINE_INLINE Words narrow(Floats vector, BFloat16*) {
  const Words bits = Words(vector);
  return vector != vector ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

PODLINE_INLINE Words narrow(Floats vector, int8_t*) { return Words(vector + kRounder); }

template <int kMantissaBits>
PODLINE_INLINE Words narrow_to_float8(Floats vector) {
  constexpr int kDropped = 23 - kMantissaBits, kBias = (1 << (6 - kMantissaBits)) - 1;
  constexpr float kSmallestNormal = 2.0f / (1 << kBias);
  constexpr float kSubnormalStep = kSmallestNormal / (1 << kMantissaBits);
  const Words bits = Words(vector) & 0x7fffffff;
  const Words rounded = (bits + ((1 << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
  const Words normal = rounded - ((127 - kBias) << kMantissaBits);
  const Words subnormal = Words(Floats(bits) / kSubnormalStep + kRounder);
  return (Floats(bits) < kSmallestNormal ? subnormal : normal) | (Words(vector) >> 24 & 0x80);
}

PODLINE_INLINE Words narrow(Floats vector, Float8E4M3*) { return narrow_to_float8<3>(vector); }

PODLINE_INLINE Words narrow(Floats vector, Float8E5M2*) { return narrow_to_float8<2>(vector); }

// Never zero. A vector that is not finite gets a scale that is not, since its bytes can't say so.
template <typename Stored>
PODLINE_INLINE float find_scale(const float* vector, int64_t size) {
  Floats peaks{}, faults{};
  for (int64_t d = 0; d < size; d += kLanes) {
    const Floats elements = load(vector + d);
    peaks = max(peaks, max(elements, -elements));
    faults += elements * 0;
  }
  const float scale = std::max(max_of_lanes(peaks) / kLargest<Stored>, std::numeric_limits<float>::min());
  return scale + sum_of_lanes(faults);
}

// Returns the scale, which is 1 for a type that has none.
template <int kStride, typename Stored>
PODLINE_INLINE float store_vector(const float* vector, int64_t size, Stored* target) {
  using Bits = std::conditional_t<sizeof(Stored) == 1, uint8_t,
                                  std::conditional_t<sizeof(Stored) == 2, uint16_t, uint32_t>>;
  const float scale = kIsScaled<Stored> ? find_scale<Stored>(vector, size) : 1;
  for (int64_t d = 0; d < size; d += kLanes) {
    const Words lanes = narrow(load(vector + d) / scale, target);
    PODLINE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const Bits bits = lanes[lane];
      std::memcpy(target + (d + lane) * kStride, &bits, sizeof bits);
    }
  }
  return scale;
}

template <typename Stored>
PODLINE_OUTLINE void store_block(const Attention<Stored>& problem, const QueryBlock& block) {
  const int64_t head_dim = problem.head_dim, key_head = problem.heads + block.kv_head;
  float* const key = scratch(head_dim);
  for (int64_t token = block.first_token; token < block.first_token + block.tokens; ++token) {
    const int64_t position = problem.rows.position(block.row, token), index = position % kSpanLength;
    const int64_t span = problem.find_span(block.row, block.kv_head, position);
    Stored* const entries = problem.entries_of(span);
    read_rotated(problem, token, key_head, 1, key);
    const float* value = problem.head_of(token, key_head + problem.kv_heads);
    const float key_scale = store_vector<kSpanLength>(key, head_dim, entries + index);
    const float value_scale = store_vector<1>(value, head_dim, entries + (kSpanLength + index) * head_dim);
    if constexpr (kIsScaled<Stored>) {
      problem.scales_of(span)[index] = key_scale;
      problem.scales_of(span)[kSpanLength + index] = value_scale;
    }
  }
}

template <typename Stored>
void store_tokens(const Attention<Stored>& problem, const std::vector<QueryBlock>& blocks) {
  if (problem.rows.bounds[problem.rows.count] < kMinParallelStore) {
    for (const QueryBlock& block : blocks) store_block(problem, block);
  } else {
    parallel_for(blocks.size(), [&](int64_t task) { store_block(problem, blocks[task]); });
  }
}
