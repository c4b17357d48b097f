// What the kernels compute, and the table through which one instruction set offers them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <type_traits>

namespace podline {

enum class BFloat16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E5M2 : uint8_t {};

// Elements of one byte come with float scales.
template <typename Element>
constexpr bool kIsScaled = sizeof(Element) == 1;

// Words of eight 4-bit weights: see kernels/matmul/nibbles.py. Those of ShiftedInt4s come with zeros.
enum class Int4s : uint32_t {};
enum class ShiftedInt4s : uint32_t {};
enum class Float4s : uint32_t {};

template <typename Element>
constexpr bool kIsNibbles = std::is_enum_v<Element> && sizeof(Element) == 4;

// How many weights an element holds.
template <typename Element>
constexpr int kPacking = kIsNibbles<Element> ? 8 : 1;

// The words of scales and zeros that come before each run of nibbles.
template <typename Element>
constexpr int kHeader = !kIsNibbles<Element>               ? 0
                        : std::is_same_v<Element, Float4s> ? 8
                        : std::is_same_v<Element, Int4s>   ? 16
                                                           : 24;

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
  const Weight* panels;  // [groups, panels, panel_size()]
  const float* scales;   // [groups, panels, blocks, kPanelWidth], beside weights of one byte
  const int32_t* sizes;  // [groups]
  float* result;         // [tokens, outputs]
  int64_t groups, inputs, outputs, blocks;
  bool scales_are_exponents;  // Those of Float4s are either that or Float8E4M3.
  Fusion fusion;

  int64_t panel_size() const { return inputs / kPacking<Weight> * kPanelWidth + blocks * kHeader<Weight>; }
};

// The arrays of kernels/attention/rows.py.
struct Rows {
  const int32_t *bounds, *lengths, *slots, *page_tables;
  const int32_t* ahead;  // [tokens], or null
  int64_t count, pages_per_slot;

  const int32_t* page_table(int64_t row) const { return page_tables + slots[row] * pages_per_slot; }

  int64_t position(int64_t row, int64_t token) const { return lengths[row] - (bounds[row + 1] - token); }

  int64_t last_visible(int64_t row, int64_t token) const {
    return position(row, ahead ? std::clamp(token + ahead[token], token, bounds[row + 1] - int64_t{1}) : token);
  }
};

// The arrays are those of kernels/attention/__init__.py.
template <typename Stored>
struct Attention {
  const float* projected;  // [tokens, heads, head_dim], or to store [tokens, heads + 2 * kv_heads, head_dim]
  const float *cos, *sin;  // [tokens, waves]
  const float* sinks;      // [heads], or null
  Stored* pages;
  float *scales, *result;
  Rows rows;
  int64_t heads, kv_heads, head_dim, waves, page_size, window;
  int64_t folds;  // A head's scales have room for those of this many.
  float scale;
  float cap;  // A score s becomes cap * tanh(s / cap), unless this is 0.
  bool chunked, stores;

  const float* head_of(int64_t token, int64_t head) const {
    return projected + (token * (stores ? heads + 2 * kv_heads : heads) + head) * head_dim;
  }

  // Which of the pool's spans holds `position` of a row's sequence.
  int64_t find_span(int64_t row, int64_t kv_head, int64_t position) const {
    const uint32_t span = position / kSpanLength, page_spans = page_size / kSpanLength;
    return (rows.page_table(row)[span / page_spans] * kv_heads + kv_head) * page_spans + span % page_spans;
  }

  Stored* entries_of(int64_t span) const { return pages + span * 2 * kSpanLength * head_dim; }

  float* scales_of(int64_t span) const {
    const int64_t in_page = span % (page_size / kSpanLength);
    return scales + ((span - in_page) * folds + in_page) * 2 * kSpanLength;
  }

  int64_t first_visible(int64_t position) const {
    return chunked ? position / window * window : std::max<int64_t>(position + 1 - window, 0);
  }
};

// The pages are those of the plain form, with one head: see kernels/attention/pages.py.
template <typename Stored>
struct LatentAttention {
  const float* queries;  // [tokens, heads, width]
  const Stored* pages;   // [pages, page_size, width]
  const float* scales;   // [pages, 2, page_size]
  float* result;         // [tokens, heads, latent_dim]
  Rows rows;
  int64_t heads, width, latent_dim, page_size;
  float scale;
  const int32_t* picks = nullptr;  // [tokens, pick_count]: the only positions that each token reads
  int64_t pick_count = 0;
  int64_t rate = 1;             // tokens for each entry. A token sees those that are whole.
  int64_t window = INT32_MAX;   // of the latest entries
  float* log_totals = nullptr;  // [tokens, heads]: of the softmax's weights

  int64_t seen(int64_t row, int64_t token) const { return (rows.position(row, token) + 1) / rate; }
  bool reads_by_token() const { return picks || rate > 1 || window < INT32_MAX; }
};

template <typename Stored>
struct Indexer {
  LatentAttention<Stored> keys;  // with the indexer's queries, and no result
  const float* weights;          // [tokens, heads]
  int32_t* picks;                // [tokens, count]
  int64_t count, block, latest;
};

constexpr int32_t kGoOn = -1;

// A token has one decay for a matrix, one for each of its rows, or a decay and a rate for each column.
enum class Rule { kGatedDelta, kKimiDelta, kMamba2 };

// The arrays of kernels/recurrent/rule.py, and the segments of kernels/recurrent/route.py.
struct Recurrence {
  Rule rule;
  const float *queries, *keys, *values, *decays, *rates;
  float *matrices, *result;
  const int32_t *bounds, *sources, *targets;
  int64_t count, value_heads, values_per_key, key_dim, value_dim;
};

template <typename Problem>
using Kernel = void (*)(const Problem&);

template <template <typename> typename Problem, typename... Elements>
using KernelsFor = std::tuple<Kernel<Problem<Elements>>...>;

template <template <typename> typename Problem>
using KernelsForPages = KernelsFor<Problem, float, BFloat16, int8_t, Float8E4M3, Float8E5M2>;

using MatmulKernels = KernelsFor<Matmul, float, BFloat16, int8_t, Float8E4M3, Int4s, ShiftedInt4s, Float4s>;

struct Kernels {
  int lanes;  // Attention needs a head_dim that is a multiple of this.
  decltype(std::tuple_cat(MatmulKernels{}, KernelsForPages<Attention>{}, KernelsForPages<LatentAttention>{},
                          KernelsForPages<Indexer>{}, std::tuple<Kernel<Recurrence>>{}))
      table;

  template <typename Problem>
  void run(const Problem& problem) const {
    std::get<Kernel<Problem>>(table)(problem);
  }
};

// They round the inputs. Those for 8-bit weights need one scale for each output, and whole vectors of inputs.
using IntegerKernels = KernelsFor<Matmul, int8_t, Int4s, ShiftedInt4s, Float4s>;

namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; extern const IntegerKernels kIntegerKernels; }
namespace avx512 { extern const Kernels kKernels; }

constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

}  // namespace podline
