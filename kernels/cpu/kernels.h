// What the kernels compute, and the table through which one instruction set offers them.
#pragma once

#include <cstdint>

namespace podline {

enum class BFloat16 : uint16_t {};

// Weights are packed as [panels, inputs, kPanelWidth]: one panel holds that many outputs.
constexpr int kPanelWidth = 32;

// A head's page is a series of spans. Each has its keys as [head_dim, kSpanLength], so that
// scores need no sum across lanes, and then its values as [kSpanLength, head_dim].
constexpr int kSpanLength = 16;

template <typename Weight>
struct Matmul {
  const float* x;        // [tokens, inputs]
  const Weight* panels;  // [panels, inputs, kPanelWidth]
  float* result;         // [tokens, outputs]
  int64_t tokens, inputs, outputs;
};

// The arrays are those of kernels/attention.py and kernels/rows.py.
template <typename Stored>
struct Attention {
  const float *queries, *keys, *values;
  Stored* pages;
  float* result;
  const int32_t *bounds, *lengths, *slots, *page_tables;
  int64_t rows, heads, kv_heads, head_dim, page_size, pages_per_slot;
  float scale;

  // The span that holds `position` of a row's sequence.
  Stored* span(int64_t row, int64_t kv_head, int64_t position) const {
    const int64_t page = page_tables[slots[row] * pages_per_slot + position / page_size];
    const int64_t first = position % page_size / kSpanLength * kSpanLength;
    return pages + ((page * kv_heads + kv_head) * page_size + first) * 2 * head_dim;
  }

  int64_t position(int64_t row, int64_t token) const { return lengths[row] - (bounds[row + 1] - token); }
};

template <typename Element>
struct TypedKernels {
  void (*matmul)(const Matmul<Element>&);
  void (*attend)(const Attention<Element>&);
};

struct Kernels : TypedKernels<float>, TypedKernels<BFloat16> {
  int lanes;  // `attend` needs a head_dim that is a multiple of this.

  template <typename Element>
  const TypedKernels<Element>& of() const {
    return *this;
  }
};

namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

}  // namespace podline
