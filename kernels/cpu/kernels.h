// What the kernels compute, and the table through which one instruction set offers them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

namespace podline {

enum class BFloat16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};

// Elements of one byte come with float scales.
template <typename Element>
constexpr bool kIsScaled = sizeof(Element) == 1;

// Weights are packed as [panels, inputs, kPanelWidth]: one panel holds that many outputs.
constexpr int kPanelWidth = 32;

// A head's page is a series of spans. Each has its keys as [head_dim, kSpanLength], so that
// scores need no sum across lanes, and then its values as [kSpanLength, head_dim].
// Its scales, if it has any, are kSpanLength for the keys and then as many for the values.
constexpr int kSpanLength = 16;

enum class Gate { kNone, kSilu, kGeluTanh };

// The steps of kernels/fusion.py. Those whose pointer is null are left out.
struct Fusion {
  const float* norm_gains = nullptr;  // [inputs]
  float norm_eps = 0;
  Gate gate = Gate::kNone;          // The weight has whole panels of gates, and then as many of values.
  const float* residual = nullptr;  // [tokens, outputs]
};

// Each group has the next `sizes[group]` tokens and a weight of its own. An ordinary matmul is one group.
template <typename Weight>
struct Matmul {
  const float* x;        // [tokens, inputs]
  const Weight* panels;  // [groups, panels, inputs, kPanelWidth]
  const float* scales;   // [groups, panels, blocks, kPanelWidth]
  const int32_t* sizes;  // [groups]
  float* result;         // [tokens, outputs]
  int64_t groups, inputs, outputs, blocks;
  Fusion fusion;
};

// The arrays of kernels/attention/rows.py.
struct Rows {
  const int32_t *bounds, *lengths, *slots, *page_tables;
  int64_t count, pages_per_slot;

  const int32_t* page_table(int64_t row) const { return page_tables + slots[row] * pages_per_slot; }

  int64_t position(int64_t row, int64_t token) const { return lengths[row] - (bounds[row + 1] - token); }
};

// The arrays are those of kernels/attention/__init__.py.
template <typename Stored>
struct Attention {
  const float* projected;  // [tokens, heads, head_dim], or to store [tokens, heads + 2 * kv_heads, head_dim]
  const float *cos, *sin;  // [tokens, head_dim / 2], or null to rotate nothing
  Stored* pages;
  float *scales, *result;
  Rows rows;
  int64_t heads, kv_heads, head_dim, page_size, window;
  float scale;
  bool stores;

  const float* head_of(int64_t token, int64_t head) const {
    return projected + (token * (stores ? heads + 2 * kv_heads : heads) + head) * head_dim;
  }

  // Which of the pool's spans holds `position` of a row's sequence.
  int64_t find_span(int64_t row, int64_t kv_head, int64_t position) const {
    const uint32_t span = position / kSpanLength, page_spans = page_size / kSpanLength;
    return (rows.page_table(row)[span / page_spans] * kv_heads + kv_head) * page_spans + span % page_spans;
  }

  Stored* entries_of(int64_t span) const { return pages + span * 2 * kSpanLength * head_dim; }

  float* scales_of(int64_t span) const { return scales + span * 2 * kSpanLength; }

  int64_t first_visible(int64_t position) const { return std::max<int64_t>(position + 1 - window, 0); }
};

template <typename Problem>
using Kernel = void (*)(const Problem&);

struct Kernels {
  int lanes;  // Attention needs a head_dim that is a multiple of this.
  std::tuple<Kernel<Matmul<float>>, Kernel<Matmul<BFloat16>>, Kernel<Matmul<int8_t>>,
             Kernel<Matmul<Float8E4M3>>, Kernel<Attention<float>>, Kernel<Attention<BFloat16>>,
             Kernel<Attention<int8_t>>, Kernel<Attention<Float8E4M3>>, Kernel<Attention<Float8E5M2>>>
      table;

  template <typename Problem>
  void run(const Problem& problem) const {
    std::get<Kernel<Problem>>(table)(problem);
  }
};

namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

}  // namespace podline
