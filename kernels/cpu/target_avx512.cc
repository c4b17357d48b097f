// The kernels for AVX-512.
#include "target.h"

#ifdef __x86_64__
PODLINE_BEGIN_TARGET("avx512f,avx2,fma")
namespace podline::avx512 {

constexpr int kLanes = 16;
constexpr int kTileRows = 8;  // More rows would evict each other from an 8-way cache when 4 KiB apart.
using Floats = float __attribute__((vector_size(4 * kLanes)));

PODLINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

PODLINE_INLINE Floats load(const BFloat16* source) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

#include "generic.h"

}  // namespace podline::avx512
PODLINE_END_TARGET
#endif
