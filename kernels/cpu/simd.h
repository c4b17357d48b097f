// Vector operations and register tiles. Part of generic.h.

using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));
using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));
using Lanes = std::make_index_sequence<kLanes>;

constexpr int kCacheLine = 64;
constexpr float kLog2E = 1.44269504f;
constexpr float kRounder = 3 << 22;  // Adding it leaves the nearest integer in the low bits.

PODLINE_INLINE Floats splat(float value) { return value - Floats{}; }

PODLINE_INLINE Floats load(const float* source) {
  Floats vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

// A Float8E5M2 is the upper half of a float16.
PODLINE_INLINE Floats load(const Float8E5M2* source) { return widen(load_sign_extended(source) << 8); }

// A Float8E4M3 has one exponent bit less, so in a float16's place it comes out 256 times too small.
PODLINE_INLINE Floats load(const Float8E4M3* source) {
  return widen(load_sign_extended(source) << 7 & 0xbfff);
}

// What the scale of a loaded element must make up for.
template <typename Element>
constexpr float kLoadFactor = std::is_same_v<Element, Float8E4M3> ? 256 : 1;

// A word of two BFloat16 splits into floats with one instruction each. The price is that a pair of
// vectors holds the even and the odd outputs, which `restore_order` undoes.
PODLINE_INLINE void load_pair(const BFloat16* source, Floats* pair) {
  Words words;
  std::memcpy(&words, source, sizeof words);
  pair[0] = Floats(words << 16);
  pair[1] = Floats(words & 0xffff0000);
}

template <typename Element>
PODLINE_INLINE void load_pair(const Element* source, Floats* pair) {
  pair[0] = load(source);
  pair[1] = load(source + kLanes);
}

PODLINE_INLINE void store(float* target, Floats vector) { std::memcpy(target, &vector, sizeof vector); }

PODLINE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

template <size_t... kLane>
PODLINE_INLINE Ints lane_numbers(std::index_sequence<kLane...>) {
  return Ints{kLane...};
}

// a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], ...
template <int kFirst, size_t... kLane>
PODLINE_INLINE Floats interleave(Floats a, Floats b, std::index_sequence<kLane...>) {
  return Floats{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

template <int kDistance, size_t... kLane>
PODLINE_INLINE Floats swap_lanes(Floats vector, std::index_sequence<kLane...>) {
  return Floats{vector[kLane ^ kDistance]...};
}

template <int kDistance = kLanes / 2>
PODLINE_INLINE float max_of_lanes(Floats vector) {
  if constexpr (kDistance == 0) return vector[0];
  else return max_of_lanes<kDistance / 2>(max(vector, swap_lanes<kDistance>(vector, Lanes{})));
}

template <int kDistance = kLanes / 2>
PODLINE_INLINE float sum_of_lanes(Floats vector) {
  if constexpr (kDistance == 0) return vector[0];
  else return sum_of_lanes<kDistance / 2>(vector + swap_lanes<kDistance>(vector, Lanes{}));
}

// 2^x for x <= 0, within 3e-7. It is exactly 1 at 0, and exactly 0 below -100, so that no
// product with it is subnormal and slow.
PODLINE_INLINE Floats exp2(Floats x) {
  constexpr float kTaylor[] = {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                               2.4022651e-1f, 6.9314718e-1f, 1.0f};
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power = splat(kTaylor[0]);
  PODLINE_UNROLL
  for (int term = 1; term < 7; ++term) power = multiply_add(power, fraction, splat(kTaylor[term]));
  return x < -100.0f ? Floats{} : power * Floats((Words(rounded) + 127) << 23);
}

enum class Locality { kOnce = 0, kKept = 3 };

template <int kCount, Locality kLocality = Locality::kKept, typename Element>
PODLINE_INLINE void prefetch(const Element* elements) {
  PODLINE_UNROLL
  for (int index = 0; index < kCount; index += kCacheLine / sizeof(Element)) {
    __builtin_prefetch(elements + index, 0, int(kLocality));
  }
}

// Fetches the weights that come next at an even pace, so that memory and arithmetic overlap.
struct Prefetcher {
  uintptr_t address;  // An integer, because it runs past the last panel.
  int64_t step;
};

// A block of a matrix product that lives in registers.
template <int kRows, int kVectors>
struct Tile {
  Floats sums[kRows][kVectors] = {};

  // Adds the outer product of a matrix's column and `vectors`.
  PODLINE_INLINE void accumulate(const float* column, int64_t stride, const Floats (&vectors)[kVectors]) {
    PODLINE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(column[row * stride]);
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(factor, vectors[v], sums[row][v]);
    }
  }

  // For sums over vectors that `load_pair` made from this type.
  template <typename Element>
  PODLINE_INLINE void restore_order() {
    if constexpr (std::is_same_v<Element, BFloat16>) {
      PODLINE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        PODLINE_UNROLL
        for (int v = 0; v < kVectors; v += 2) {
          const Floats even = sums[row][v], odd = sums[row][v + 1];
          sums[row][v] = interleave<0>(even, odd, Lanes{});
          sums[row][v + 1] = interleave<kLanes / 2>(even, odd, Lanes{});
        }
      }
    }
  }

  // Stores `combine(sums, row, vector, old)` for each vector of `target`, whose rows are `stride` apart.
  template <typename Combine>
  PODLINE_INLINE void merge(float* target, int64_t stride, const Combine& combine) const {
    PODLINE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* address = target + row * stride + v * kLanes;
        store(address, combine(sums[row][v], row, v, address));
      }
    }
  }

  PODLINE_INLINE void write(float* target, int64_t stride) const {
    merge(target, stride, [&](Floats sum, int, int, const float*) PODLINE_FLAT { return sum; });
  }

  // Each column of the tile is multiplied by its own scale first.
  PODLINE_INLINE void add_scaled_to(float* target, int64_t stride, const Floats (&scales)[kVectors]) const {
    merge(target, stride, [&](Floats sum, int, int v, const float* old) PODLINE_FLAT {
      return multiply_add(sum, scales[v], load(old));
    });
  }
};

template <int kHeight = kTileRows, typename Body>
PODLINE_INLINE void with_height(int64_t height, int64_t first, const Body& body) {
  if (height == kHeight) return body(std::integral_constant<int, kHeight>{}, first);
  if constexpr (kHeight > 1) with_height<kHeight - 1>(height, first, body);
}

// Calls `body(height, first_row)` for each tile of `rows`, with the height as a compile-time constant.
// Tiles are of nearly equal height, since a low one has too few sums to hide the FMA's latency.
template <typename Body>
PODLINE_INLINE void for_each_tile(int64_t rows, const Body& body) {
  for (int64_t tiles = ceil_div(rows, kTileRows), first = 0; tiles > 0; --tiles) {
    const int64_t height = ceil_div(rows - first, tiles);
    with_height(height, first, body);
    first += height;
  }
}
