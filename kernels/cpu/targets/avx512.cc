// The kernels for AVX-512.
#include "target.h"

#ifdef __x86_64__
PODLINE_BEGIN_TARGET("avx512f,avx2,fma")
namespace podline::avx512 {

constexpr int kLanes = 16;
constexpr int kTileRows = 8;  // More rows would evict each other from an 8-way cache when 4 KiB apart.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

PODLINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

PODLINE_INLINE Floats load(const BFloat16* source) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

PODLINE_INLINE Floats load(const int8_t* source) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

PODLINE_INLINE Halves load_sign_extended(const void* bytes) {
  return Halves(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(bytes))));
}

PODLINE_INLINE Floats widen(Halves float16s) { return _mm512_cvtph_ps(__m256i(float16s)); }

// By the lowest four bits of each lane of `indices`.
#define PODLINE_HAS_LOOK_UP
PODLINE_INLINE Floats look_up(Floats table, Floats indices) {
  return _mm512_permutexvar_ps(__m512i(indices), table);
}

#include "generic.h"

}  // namespace podline::avx512
PODLINE_END_TARGET
#endif
