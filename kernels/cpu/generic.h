// The kernels, written once for any vector width. Each target_*.cc includes this inside its own
// namespace, after defining kLanes, kTileRows, Floats, multiply_add and the load of BFloat16.

#include "simd.h"

#include "attention.h"
#include "matmul.h"

const Kernels kKernels{{matmul<float>, attend<float>}, {matmul<BFloat16>, attend<BFloat16>}, kLanes};
