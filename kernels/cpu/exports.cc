// The library's interface: XLA FFI handlers, which check all that the kernels take on trust, and the
// settings that kernels/native.py calls.

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <numeric>
#include <string>
#include <string_view>

#include "dispatch.h"
#include "placement.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

namespace podline {
namespace {

namespace ffi = xla::ffi;
using ffi::Error;
using Indices = ffi::BufferR1<ffi::S32>;
using Tables = ffi::BufferR2<ffi::S32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using Heads = ffi::BufferR3<ffi::F32>;
using Optional = ffi::Buffer<ffi::F32>;  // Empty where the operand is left out.

// XLA binds a handler's parameters by their types, and an attribute's type carries its name.
constexpr char kScale[] = "scale", kDtype[] = "dtype", kForm[] = "form", kGate[] = "gate", kEps[] = "norm_eps",
               kMayRound[] = "may_round", kRate[] = "rate", kWindow[] = "window", kBlock[] = "block",
               kLatest[] = "latest";
template <const char* kName>
using Count = ffi::Attr<int64_t, kName>;
template <const char* kName>
using Text = ffi::Attr<std::string_view, kName>;

template <typename Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(dimensions.begin(), dimensions.end(), shape.begin(), shape.end());
}

const float* data_or_null(const Optional& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

bool is_empty_or(const Optional& buffer, std::initializer_list<int64_t> shape) {
  return !data_or_null(buffer) || has_shape(buffer, shape);
}

template <typename Element>
constexpr ffi::DataType kDataType = ffi::F32;
template <>
constexpr ffi::DataType kDataType<BFloat16> = ffi::BF16;
template <>
constexpr ffi::DataType kDataType<int8_t> = ffi::S8;
template <>
constexpr ffi::DataType kDataType<Float8E4M3> = ffi::F8E4M3FN;
template <>
constexpr ffi::DataType kDataType<Float8E5M2> = ffi::F8E5M2;

// Calls `body` with `data` as a pointer to elements of `type`, which must be one of those listed.
template <typename Element, typename... Others, typename Body>
Error with_elements(ffi::DataType type, void* data, const Body& body) {
  if (type == kDataType<Element>) return body(static_cast<Element*>(data));
  if constexpr (sizeof...(Others) > 0) return with_elements<Others...>(type, data, body);
  return Error::InvalidArgument("no kernel takes weights or pages of this type");
}

// Pages of bytes are always held as int8, and `name` says what those stand for.
ffi::DataType stored_type(const ffi::AnyBuffer& pages, std::string_view name) {
  if (pages.element_type() != ffi::S8) return pages.element_type();
  return name == "float8_e4m3fn" ? ffi::F8E4M3FN : name == "float8_e5m2" ? ffi::F8E5M2 : ffi::S8;
}

// Whether this has `rows` of `width` for each panel of each group, with or without an axis for a single group.
template <typename Buffer>
bool is_packed(const Buffer& buffer, int64_t groups, int64_t outputs, int64_t rows, int64_t width = kPanelWidth) {
  const int64_t panels = ceil_div(outputs, kPanelWidth);
  return has_shape(buffer, {groups, panels, rows, width}) || (groups == 1 && has_shape(buffer, {panels, rows, width}));
}

// A packed weight. `form` is that of nibbles, and empty for any other.
struct Operands {
  ffi::AnyBuffer packed;
  Optional scales;
  std::string_view form;
  bool may_round;  // the inputs, to multiply in integers

  template <typename Body>
  Error with_panels(const Body& body) const {
    void* const data = packed.untyped_data();
    if (form.empty()) {
      return with_elements<float, BFloat16, int8_t, Float8E4M3>(packed.element_type(), data, body);
    }
    if (packed.element_type() != ffi::S32) return Error::InvalidArgument("matmul: nibbles come in int32");
    if (form == "int4 with zeros") return body(static_cast<ShiftedInt4s*>(data));
    return form == "int4" ? body(static_cast<Int4s*>(data)) : body(static_cast<Float4s*>(data));
  }
};

Error multiply(Matrix x, const Operands& weight, const int32_t* sizes, int64_t groups, const Fusion& fusion,
               Matrix result) {
  const int64_t tokens = x.dimensions()[0], inputs = x.dimensions()[1], outputs = result.dimensions()[1];
  const bool is_gated = fusion.gate != Gate::kNone;
  const int64_t sums = is_gated ? 2 * outputs : outputs;
  return weight.with_panels([&](auto* panels) {
    using Weight = std::remove_pointer_t<decltype(panels)>;
    const auto axes = kIsNibbles<Weight> ? weight.packed.dimensions() : weight.scales.dimensions();
    const int64_t blocks = axes.size() < 2 ? 1 : axes[axes.size() - 2];
    if (blocks < 1 || inputs % (blocks * kPacking<Weight>) ||
        (kIsScaled<Weight> && !is_packed(weight.scales, groups, sums, blocks))) {
      return Error::InvalidArgument("matmul: the scales do not divide the weight");
    }
    const Matmul<Weight> problem{x.typed_data(), panels, weight.scales.typed_data(), sizes, result.typed_data(),
                                 groups, inputs, outputs, blocks, weight.form == "mxfp4", fusion};
    const int64_t rows = kIsNibbles<Weight> ? blocks : inputs;
    if (rows < 1 || !is_packed(weight.packed, groups, sums, rows, problem.panel_size() / rows) ||
        !has_shape(result, {tokens, outputs}) || (is_gated && outputs % kPanelWidth)) {
      return Error::InvalidArgument("matmul: the shapes do not agree");
    }
    const InstructionSet& set = *current_set;
    if constexpr (kIsNibbles<Weight> || std::is_same_v<Weight, int8_t>) {
      if (weight.may_round && set.integer_kernels && (kIsNibbles<Weight> || (blocks == 1 && inputs % 8 == 0))) {
        std::get<Kernel<Matmul<Weight>>>(*set.integer_kernels)(problem);
        return Error::Success();
      }
    }
    set.kernels->run(problem);
    return Error::Success();
  });
}

Error matmul(Matrix x, ffi::AnyBuffer packed, Optional scales, Indices live,
             Optional norm_gains, Optional residual, ffi::Attr<float, kEps> norm_eps, Text<kGate> gate,
             Text<kForm> form, ffi::Attr<bool, kMayRound> may_round, ffi::Result<Matrix> result) {
  if (!has_shape(live, {1})) return Error::InvalidArgument("matmul: `live` must be one number");
  const int64_t tokens = result->dimensions()[0], outputs = result->dimensions()[1];
  if (!is_empty_or(norm_gains, {x.dimensions()[1]}) || !is_empty_or(residual, {tokens, outputs})) {
    return Error::InvalidArgument("matmul: the norm or the residual has the wrong shape");
  }
  Fusion fusion{data_or_null(norm_gains), *norm_eps, Gate::kNone, data_or_null(residual)};
  if (*gate == "silu") {
    fusion.gate = Gate::kSilu;
  } else if (*gate == "gelu_pytorch_tanh") {
    fusion.gate = Gate::kGeluTanh;
  } else if (!gate->empty()) {
    return Error::InvalidArgument("matmul: no kernel has the activation " + std::string(*gate));
  }
  const int32_t size = std::clamp<int64_t>(live.typed_data()[0], 0, tokens);
  std::fill(result->typed_data() + size * outputs, result->typed_data() + tokens * outputs, 0.0f);
  return multiply(x, {packed, scales, *form, *may_round}, &size, 1, fusion, *result);
}

Error grouped_matmul(Matrix x, ffi::AnyBuffer packed, Optional scales,
                     Indices sizes, Text<kForm> form, ffi::Attr<bool, kMayRound> may_round,
                     ffi::Result<Matrix> result) {
  const int32_t *first = sizes.typed_data(), *end = first + sizes.element_count();
  if (std::any_of(first, end, [](int32_t size) { return size < 0; }) ||
      std::accumulate(first, end, int64_t{0}) > x.dimensions()[0]) {
    return Error::InvalidArgument("matmul: the groups' sizes are out of range");
  }
  return multiply(x, {packed, scales, *form, *may_round}, first, end - first, Fusion{}, *result);
}

// The arrays of kernels/attention/rows.py, as they arrive.
struct RowBuffers {
  Indices count, bounds, lengths, slots;
  Tables page_tables;

  Rows rows(const int32_t* ahead) const {
    return {bounds.typed_data(), lengths.typed_data(),  slots.typed_data(),         page_tables.typed_data(),
            ahead,               count.typed_data()[0], page_tables.dimensions()[1]};
  }
};

// Only what the live rows reach is looked at: the rest of the tables may hold anything.
Error check_rows(const RowBuffers& given, int64_t tokens, const ffi::AnyBuffer& pool, int64_t window,
                 int64_t rate = 1) {
  const int64_t max_rows = given.lengths.dimensions()[0], slots = given.page_tables.dimensions()[0];
  if (!has_shape(given.count, {1}) || !has_shape(given.bounds, {max_rows + 1}) ||
      !has_shape(given.slots, {max_rows})) {
    return Error::InvalidArgument("attention: the shapes do not agree");
  }
  const Rows rows = given.rows(nullptr);
  const int64_t pages = pool.dimensions()[0], page_size = pool.dimensions()[2] * rate;
  if (rows.count < 0 || rows.count > max_rows) {
    return Error::InvalidArgument("attention: the count " + std::to_string(rows.count) + " is out of range");
  }
  if (window < 1) return Error::InvalidArgument("attention: the window is empty");
  if (rows.bounds[0] != 0) return Error::InvalidArgument("attention: the bounds do not start at 0");
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto out_of_range = [row](const char* what, int64_t value) {
      return Error::InvalidArgument("attention: row " + std::to_string(row) + "'s " + what + " " +
                                    std::to_string(value) + " is out of range");
    };
    const int64_t first = rows.bounds[row], end = rows.bounds[row + 1];
    const int64_t length = rows.lengths[row], slot = rows.slots[row];
    if (end < first || end > tokens) return out_of_range("bound", end);
    if (end == first) continue;
    if (length < end - first || length > rows.pages_per_slot * page_size) {
      return out_of_range("length", length);
    }
    if (slot < 0 || slot >= slots) return out_of_range("slot", slot);
    const int32_t* table = rows.page_table(row);
    const int64_t first_page = std::max<int64_t>(rows.position(row, first) + 1 - window, 0) / page_size;
    for (int64_t index = first_page, used = ceil_div(length, page_size); index < used; ++index) {
      if (table[index] < 0 || table[index] >= pages) return out_of_range("page", table[index]);
    }
  }
  return Error::Success();
}

bool is_aliased(const void* argument, ffi::RemainingRets results, size_t index) {
  auto result = results.get<ffi::AnyBuffer>(index);
  return result.has_value() && result.value()->untyped_data() == argument;
}

void clear_padding(Heads result, const Rows& rows) {
  const int64_t token_size = result.dimensions()[1] * result.dimensions()[2];
  float* const data = result.typed_data();
  std::fill(data + rows.bounds[rows.count] * token_size, data + result.element_count(), 0.0f);
}

template <typename Body>
Error with_pages(const ffi::AnyBuffer& pages, std::string_view dtype, const Body& body) {
  return with_elements<float, BFloat16, int8_t, Float8E4M3, Float8E5M2>(stored_type(pages, dtype),
                                                                        pages.untyped_data(), body);
}

// A call that stores returns the pages and any scales in `updated`. In one that doesn't, `projected` has
// only queries.
Error attend(Heads projected, Optional cos, Optional sin, Optional sinks, Indices ahead, ffi::AnyBuffer pages,
             Optional scales, Indices count, Indices bounds, Indices lengths, Indices slots,
             Tables page_tables, float scale, float cap, int64_t window, bool chunked, int64_t folds,
             std::string_view dtype, ffi::Result<Heads> result, ffi::RemainingRets updated) {
  if (pages.dimensions().size() != 4) return Error::InvalidArgument("attention: the pages need four axes");
  const bool stores = !updated.empty();
  const int64_t tokens = result->dimensions()[0], heads = result->dimensions()[1];
  const int64_t head_dim = result->dimensions()[2], kv_heads = pages.dimensions()[1];
  const int64_t page_count = pages.dimensions()[0], page_size = pages.dimensions()[2];
  const int64_t waves = cos.element_count() ? cos.dimensions().back() : 0;
  if (!has_shape(projected, {tokens, stores ? heads + 2 * kv_heads : heads, head_dim}) ||
      !is_empty_or(cos, {tokens, 1, waves}) || 2 * waves > head_dim ||
      sin.element_count() != cos.element_count() || !is_empty_or(sinks, {heads}) ||
      (ahead.element_count() && !has_shape(ahead, {tokens})) ||
      !has_shape(pages, {page_count, kv_heads, page_size, 2 * head_dim}) || kv_heads < 1 || heads < 1 ||
      heads % kv_heads != 0 || head_dim % 8 != 0 || page_size % kSpanLength != 0) {
    return Error::InvalidArgument("attention: the shapes do not agree");
  }
  const RowBuffers given{count, bounds, lengths, slots, page_tables};
  if (const Error error = check_rows(given, tokens, pages, window); error.failure()) return error;
  const Rows rows = given.rows(ahead.element_count() ? ahead.typed_data() : nullptr);

  return with_pages(pages, dtype, [&](auto* pool) {
    using Stored = std::remove_pointer_t<decltype(pool)>;
    if (kIsScaled<Stored> && (folds < 1 || !has_shape(scales, {page_count, kv_heads * folds, 2, page_size}))) {
      return Error::InvalidArgument("attention: the scales do not agree with the pages");
    }
    if (stores && !(is_aliased(pool, updated, 0) &&
                    (!kIsScaled<Stored> || is_aliased(scales.typed_data(), updated, 1)))) {
      return Error::InvalidArgument("attention: the pages must be aliased to the result");
    }
    clear_padding(*result, rows);
    kernels_dividing(head_dim).run(Attention<Stored>{
        projected.typed_data(), cos.typed_data(), sin.typed_data(), data_or_null(sinks), pool,
        scales.typed_data(), result->typed_data(), rows, heads, kv_heads, head_dim, waves, page_size, window,
        folds, scale, cap, chunked, stores});
    return Error::Success();
  });
}

// Calls `body` with the kernels that suit, and with a problem over pages of one head that lacks its result.
template <typename Body>
Error with_one_head(Heads queries, ffi::AnyBuffer pages, Optional scales, const RowBuffers& given,
                    int64_t first_part, int64_t rate, int64_t window, std::string_view dtype, const Body& body) {
  if (pages.dimensions().size() != 4) return Error::InvalidArgument("attention: the pages need four axes");
  const int64_t tokens = queries.dimensions()[0], heads = queries.dimensions()[1];
  const int64_t width = queries.dimensions()[2], divisor = std::gcd(first_part, width);
  const int64_t page_count = pages.dimensions()[0], page_size = pages.dimensions()[2];
  if (!has_shape(pages, {page_count, 1, page_size, width}) || first_part > width || page_size < 1 ||
      rate < 1 || (rate > 1 && window < INT32_MAX) || divisor % 4 != 0) {
    return Error::InvalidArgument("attention: the shapes do not agree");
  }
  if (const Error error = check_rows(given, tokens, pages, window, rate); error.failure()) return error;

  return with_pages(pages, dtype, [&](auto* pool) {
    using Stored = std::remove_pointer_t<decltype(pool)>;
    if (kIsScaled<Stored> && !has_shape(scales, {page_count, 1, 2, page_size})) {
      return Error::InvalidArgument("attention: the scales do not agree with the pages");
    }
    LatentAttention<Stored> problem{queries.typed_data(), pool,  scales.typed_data(), nullptr,   given.rows(nullptr),
                                    heads,                width, first_part,          page_size, 1};
    problem.rate = rate, problem.window = window;
    return body(kernels_dividing(divisor), problem);
  });
}

bool picks_are_in_range(const Rows& rows, const int32_t* picks, int64_t count, int64_t rate) {
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t token = rows.bounds[row]; token < rows.bounds[row + 1]; ++token) {
      const int64_t seen = (rows.position(row, token) + 1) / rate;
      const int32_t *first = picks + token * count, *end = first + std::min(seen, count);
      if (std::any_of(first, end, [seen](int32_t pick) { return pick < 0 || pick >= seen; })) return false;
    }
  }
  return true;
}

Error attend_latent(Heads queries, ffi::AnyBuffer pages, Optional scales, Tables picks, Indices count,
                    Indices bounds, Indices lengths, Indices slots, Tables page_tables,
                    ffi::Attr<float, kScale> scale, Count<kRate> rate, Count<kWindow> window, Text<kDtype> dtype,
                    ffi::Result<Heads> result, ffi::Result<Matrix> log_totals) {
  const int64_t tokens = queries.dimensions()[0], latent_dim = result->dimensions()[2];
  const int64_t pick_count = picks.dimensions()[1];
  if (!has_shape(*result, {tokens, queries.dimensions()[1], latent_dim}) || picks.dimensions()[0] != tokens ||
      !has_shape(*log_totals, {tokens, queries.dimensions()[1]}) || (pick_count && *window < INT32_MAX)) {
    return Error::InvalidArgument("attention: the shapes do not agree");
  }
  const RowBuffers given{count, bounds, lengths, slots, page_tables};
  const auto run = [&](const Kernels& kernels, auto problem) {
    problem.result = result->typed_data(), problem.log_totals = log_totals->typed_data(), problem.scale = *scale;
    if (pick_count) problem.picks = picks.typed_data(), problem.pick_count = pick_count;
    if (!picks_are_in_range(problem.rows, problem.picks, pick_count, *rate)) {
      return Error::InvalidArgument("attention: a pick is out of range");
    }
    clear_padding(*result, problem.rows);
    std::fill_n(log_totals->typed_data(), log_totals->element_count(), 0.0f);
    kernels.run(problem);
    return Error::Success();
  };
  return with_one_head(queries, pages, scales, given, latent_dim, *rate, *window, *dtype, run);
}

template <typename Stored>
Indexer<Stored> indexer_over(const LatentAttention<Stored>& keys, Matrix weights, Tables picks, int64_t block,
                             int64_t latest) {
  return {keys, weights.typed_data(), picks.typed_data(), picks.dimensions()[1], block, latest};
}

Error pick(Heads queries, ffi::AnyBuffer pages, Optional scales, Matrix weights, Indices count, Indices bounds,
           Indices lengths, Indices slots, Tables page_tables, Count<kRate> rate, Count<kBlock> block,
           Count<kLatest> latest, Text<kDtype> dtype, ffi::Result<Tables> picks) {
  const int64_t tokens = queries.dimensions()[0], half = queries.dimensions()[2] / 2;
  if (!has_shape(weights, {tokens, queries.dimensions()[1]}) || picks->dimensions()[0] != tokens ||
      picks->dimensions()[1] < 1 || *block < 1 || *latest < 0) {
    return Error::InvalidArgument("indexer: the shapes do not agree");
  }
  const RowBuffers given{count, bounds, lengths, slots, page_tables};
  const auto run = [&](const Kernels& kernels, auto keys) {
    std::fill_n(picks->typed_data(), picks->element_count(), -1);
    kernels.run(indexer_over(keys, weights, *picks, *block, *latest));
    return Error::Success();
  };
  return with_one_head(queries, pages, scales, given, half, *rate, INT32_MAX, *dtype, run);
}

using Values = ffi::BufferR4<ffi::F32>;
using States = ffi::Buffer<ffi::F32, 5>;

Error recur(Heads queries, Heads keys, Values values, Values decays, Values rates, States matrices, Indices count,
            Indices bounds, Indices sources, Indices targets, Text<kForm> form, ffi::Result<Values> result,
            ffi::Result<States> updated) {
  const auto axes = matrices.dimensions();
  const int64_t states = axes[0], heads = axes[1], group = axes[2], key_dim = axes[3], value_dim = axes[4];
  const int64_t tokens = keys.dimensions()[0];
  const Rule rule = *form == "mamba2_rule" ? Rule::kMamba2 : *form == "kimi_delta_rule" ? Rule::kKimiDelta : Rule::kGatedDelta;
  const int64_t rate_count = rule == Rule::kMamba2 ? value_dim : 1;
  const int64_t decay_count = rule == Rule::kKimiDelta ? key_dim : rate_count;
  if (!has_shape(queries, {tokens, heads, key_dim}) || !has_shape(keys, {tokens, heads, key_dim}) ||
      !has_shape(values, {tokens, heads, group, value_dim}) || !has_shape(decays, {tokens, heads, group, decay_count}) ||
      !has_shape(*result, {tokens, heads, group, value_dim}) || !has_shape(rates, {tokens, heads, group, rate_count}) ||
      !has_shape(count, {1}) || !has_shape(bounds, {tokens + 1}) || !has_shape(sources, {tokens}) ||
      !has_shape(targets, {tokens}) || value_dim % 4 != 0) {
    return Error::InvalidArgument("recurrence: the shapes do not agree");
  }
  if (updated->typed_data() != matrices.typed_data()) {
    return Error::InvalidArgument("recurrence: the states must be aliased to the result");
  }
  const Recurrence problem{rule, queries.typed_data(), keys.typed_data(), values.typed_data(), decays.typed_data(),
                           rates.typed_data(), matrices.typed_data(), result->typed_data(), bounds.typed_data(),
                           sources.typed_data(), targets.typed_data(), count.typed_data()[0], heads * group,
                           group, key_dim, value_dim};
  if (problem.count < 0 || problem.count > tokens || problem.bounds[0] != 0) {
    return Error::InvalidArgument("recurrence: the segments are out of range");
  }
  for (int64_t each = 0; each < problem.count; ++each) {
    const int64_t source = problem.sources[each], target = problem.targets[each], end = problem.bounds[each + 1];
    if (end <= problem.bounds[each] || end > tokens || source < (each ? kGoOn : 0) || source >= states ||
        target < 0 || target >= states) {
      return Error::InvalidArgument("recurrence: segment " + std::to_string(each) + " is out of range");
    }
  }
  float* const padding = problem.result + problem.bounds[problem.count] * heads * group * value_dim;
  std::fill(padding, problem.result + result->element_count(), 0.0f);
  kernels_dividing(value_dim).run(problem);
  return Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_matmul, matmul);
XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_grouped_matmul, grouped_matmul);
XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_attend_latent, attend_latent);
XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_pick, pick);
XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_recur, recur);

// XLA can't infer a binding whose number of results varies.
XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_attend, attend,
                              ffi::Ffi::Bind()
                                  .Arg<Heads>()           // projected
                                  .Arg<Optional>()        // cos
                                  .Arg<Optional>()        // sin
                                  .Arg<Optional>()        // sinks
                                  .Arg<Indices>()         // ahead
                                  .Arg<ffi::AnyBuffer>()  // pages
                                  .Arg<Optional>()        // scales
                                  .Arg<Indices>()         // count
                                  .Arg<Indices>()         // bounds
                                  .Arg<Indices>()         // lengths
                                  .Arg<Indices>()         // slots
                                  .Arg<Tables>()          // page_tables
                                  .Attr<float>("scale")
                                  .Attr<float>("cap")
                                  .Attr<int64_t>("window")
                                  .Attr<bool>("chunked")
                                  .Attr<int64_t>("folds")
                                  .Attr<std::string_view>("dtype")
                                  .Ret<Heads>()
                                  .RemainingRets());

extern "C" {

void podline_set_threads(int count) { set_thread_count(count); }

void podline_use_huge_pages(uintptr_t address, uintptr_t size) { use_huge_pages(address, size); }

const char* podline_instruction_set() { return current_set.load()->name; }

bool podline_use_instruction_set(const char* name) { return use_instruction_set(name); }

}  // extern "C"

#pragma GCC visibility pop

}  // namespace podline
