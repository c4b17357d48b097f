// The kernels for AVX2 with FMA.
#include "target.h"

#ifdef __x86_64__
PODLINE_BEGIN_TARGET("avx2,fma")
namespace podline::avx2 {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // Twelve sums and their operands fill the sixteen registers.
using Floats = float __attribute__((vector_size(4 * kLanes)));

PODLINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

PODLINE_INLINE Floats load(const BFloat16* source) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

#include "generic.h"

}  // namespace podline::avx2
PODLINE_END_TARGET
#endif
