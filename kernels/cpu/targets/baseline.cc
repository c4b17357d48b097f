// The kernels for any CPU: SSE2 on x86-64, NEON on aarch64.
#include "target.h"

namespace podline::baseline {

constexpr int kLanes = 4;
constexpr int kTileRows = 6;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

PODLINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

PODLINE_INLINE Floats load(const BFloat16* source) {
  Halves halves;
  std::memcpy(&halves, source, sizeof halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

PODLINE_INLINE Floats load(const int8_t* source) {
  return __builtin_convertvector((Ints{source[0], source[1], source[2], source[3]}), Floats);
}

PODLINE_INLINE Halves load_sign_extended(const void* source) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return __builtin_convertvector(bytes, Halves);
}

// For finite numbers. No step makes a subnormal float, which XLA's threads would flush to zero.
PODLINE_INLINE Floats widen(Halves float16s) {
  const Words bits = __builtin_convertvector(float16s, Words);
  const Floats normal = Floats(((bits & 0x7fff) << 13) + ((127 - 15) << 23));
  const Floats magnitude = normal < 0x1p-14f ? 2 * normal - 0x1p-14f : normal;
  return Floats(Words(magnitude) | (bits & 0x8000) << 16);
}

#include "generic.h"

}  // namespace podline::baseline
