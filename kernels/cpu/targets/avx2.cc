// The kernels for AVX2 with FMA. Every CPU that has both has F16C too.
#include "target.h"

#ifdef __x86_64__
PODLINE_BEGIN_TARGET("avx2,fma,f16c")
namespace podline::avx2 {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // Twelve sums and their operands fill the sixteen registers.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

PODLINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

PODLINE_INLINE Floats load(const BFloat16* source) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

PODLINE_INLINE Floats load(const int8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

PODLINE_INLINE Halves load_sign_extended(const void* bytes) {
  return Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes))));
}

PODLINE_INLINE Floats widen(Halves float16s) { return _mm256_cvtph_ps(__m128i(float16s)); }

#include "generic.h"

#include "../matmul_integers.h"

}  // namespace podline::avx2
PODLINE_END_TARGET
#endif
