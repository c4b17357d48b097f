// The kernels for any CPU: SSE2 on x86-64, NEON on aarch64.
#include "target.h"

namespace podline::baseline {

constexpr int kLanes = 4;
constexpr int kTileRows = 6;
using Floats = float __attribute__((vector_size(4 * kLanes)));

PODLINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

PODLINE_INLINE Floats load(const BFloat16* source) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
  Halves halves;
  std::memcpy(&halves, source, sizeof halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

#include "generic.h"

}  // namespace podline::baseline
