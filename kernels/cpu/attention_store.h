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
PODLINE_OUTLINE void store_head(const Attention<Stored>& problem, int64_t kv_head) {
  const Rows& rows = problem.rows;
  const int64_t head_dim = problem.head_dim;
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t token = rows.bounds[row]; token < rows.bounds[row + 1]; ++token) {
      const int64_t position = rows.position(row, token), index = position % kSpanLength;
      const int64_t source = (token * problem.kv_heads + kv_head) * head_dim;
      const int64_t span = problem.find_span(row, kv_head, position);
      Stored* key = problem.entries_of(span) + index;
      Stored* value = problem.entries_of(span) + (kSpanLength + index) * head_dim;
      const float key_scale = store_vector<kSpanLength>(problem.keys + source, head_dim, key);
      const float value_scale = store_vector<1>(problem.values + source, head_dim, value);
      if constexpr (kIsScaled<Stored>) {
        problem.scales_of(span)[index] = key_scale;
        problem.scales_of(span)[kSpanLength + index] = value_scale;
      }
    }
  }
}

template <typename Stored>
void store_tokens(const Attention<Stored>& problem) {
  if (problem.rows.bounds[problem.rows.count] < kMinParallelStore) {
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) store_head(problem, kv_head);
  } else {
    parallel_for(problem.kv_heads, [&](int64_t kv_head) { store_head(problem, kv_head); });
  }
}
