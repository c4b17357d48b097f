// Compiles the code between the two macros for another instruction set.
//
// A compiler flag would also apply to the standard library's inline functions, and the linker might
// then keep that copy for every CPU. So all that the kernels include comes first, from here.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../kernels.h"
#include "../thread_pool.h"

#define PODLINE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define PODLINE_BEGIN_TARGET(features) \
  PODLINE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PODLINE_END_TARGET PODLINE_PRAGMA(clang attribute pop)
#else
#define PODLINE_BEGIN_TARGET(features) PODLINE_PRAGMA(GCC push_options) PODLINE_PRAGMA(GCC target(features))
#define PODLINE_END_TARGET PODLINE_PRAGMA(GCC pop_options)
#endif

// Arrays of vectors stay in registers only if every loop and call that touches them is flattened.
#define PODLINE_FLAT __attribute__((always_inline))
#define PODLINE_INLINE inline PODLINE_FLAT
#define PODLINE_UNROLL PODLINE_PRAGMA(GCC unroll 24)
// An inner loop needs all the registers to itself.
#define PODLINE_OUTLINE __attribute__((noinline))
