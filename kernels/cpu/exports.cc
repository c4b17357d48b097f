// The library's interface: XLA FFI handlers, which check all that the kernels take on trust, and the
// settings that kernels/native.py calls.

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <string>

#include "dispatch.h"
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

template <typename Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(dimensions.begin(), dimensions.end(), shape.begin(), shape.end());
}

// Calls `body` with a typed pointer to the buffer's elements.
template <typename Body>
Error with_elements(const ffi::AnyBuffer& buffer, const Body& body) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return body(static_cast<float*>(buffer.untyped_data()));
    case ffi::BF16:
      return body(static_cast<BFloat16*>(buffer.untyped_data()));
    default:
      return Error::InvalidArgument("weights and pages must be float32 or bfloat16");
  }
}

Error matmul(Matrix x, ffi::AnyBuffer packed, Indices live, ffi::Result<Matrix> result) {
  const int64_t tokens = x.dimensions()[0], inputs = x.dimensions()[1], outputs = result->dimensions()[1];
  if (!has_shape(packed, {ceil_div(outputs, kPanelWidth), inputs, kPanelWidth}) || !has_shape(live, {1}) ||
      !has_shape(*result, {tokens, outputs})) {
    return Error::InvalidArgument("matmul: the shapes do not agree");
  }
  const int64_t live_tokens = std::clamp<int64_t>(live.typed_data()[0], 0, tokens);
  float* const products = result->typed_data();
  std::fill(products + live_tokens * outputs, products + tokens * outputs, 0.0f);

  return with_elements(packed, [&](auto* panels) {
    using Weight = std::remove_pointer_t<decltype(panels)>;
    const Matmul<Weight> problem{x.typed_data(), panels, products, live_tokens, inputs, outputs};
    current_instruction_set().kernels->of<Weight>().matmul(problem);
    return Error::Success();
  });
}

// Only what the live rows reach is looked at: the rest of the tables may hold anything.
template <typename Stored>
Error check_rows(const Attention<Stored>& problem, int64_t tokens, int64_t slots, int64_t pages) {
  if (problem.bounds[0] != 0) return Error::InvalidArgument("attention: the bounds do not start at 0");
  for (int64_t row = 0; row < problem.rows; ++row) {
    const auto out_of_range = [row](const char* what, int64_t value) {
      return Error::InvalidArgument("attention: row " + std::to_string(row) + "'s " + what + " " +
                                    std::to_string(value) + " is out of range");
    };
    const int64_t first = problem.bounds[row], end = problem.bounds[row + 1];
    const int64_t length = problem.lengths[row], slot = problem.slots[row];
    if (end < first || end > tokens) return out_of_range("bound", end);
    if (end == first) continue;
    if (length < end - first || length > problem.pages_per_slot * problem.page_size) {
      return out_of_range("length", length);
    }
    if (slot < 0 || slot >= slots) return out_of_range("slot", slot);
    const int32_t* table = problem.page_tables + slot * problem.pages_per_slot;
    for (int64_t index = 0, used = ceil_div(length, problem.page_size); index < used; ++index) {
      if (table[index] < 0 || table[index] >= pages) return out_of_range("page", table[index]);
    }
  }
  return Error::Success();
}

Error attend(Heads queries, Heads keys, Heads values, ffi::AnyBuffer pages, Indices count, Indices bounds,
             Indices lengths, Indices slots, Tables page_tables, float scale, ffi::Result<Heads> result,
             ffi::Result<ffi::AnyBuffer> updated_pages) {
  if (pages.dimensions().size() != 4 || pages.untyped_data() != updated_pages->untyped_data()) {
    return Error::InvalidArgument("attention: the pages must have four axes and be aliased to the result");
  }
  const int64_t tokens = queries.dimensions()[0], heads = queries.dimensions()[1];
  const int64_t head_dim = queries.dimensions()[2], kv_heads = keys.dimensions()[1];
  const int64_t page_count = pages.dimensions()[0], page_size = pages.dimensions()[2];
  const int64_t max_rows = lengths.dimensions()[0];
  if (!has_shape(keys, {tokens, kv_heads, head_dim}) || !has_shape(values, {tokens, kv_heads, head_dim}) ||
      !has_shape(pages, {page_count, kv_heads, page_size, 2 * head_dim}) || !has_shape(count, {1}) ||
      !has_shape(bounds, {max_rows + 1}) || !has_shape(slots, {max_rows}) ||
      !has_shape(*result, {tokens, heads, head_dim}) || kv_heads < 1 || heads < 1 || heads % kv_heads != 0 ||
      head_dim % 8 != 0 || page_size % kSpanLength != 0) {
    return Error::InvalidArgument("attention: the shapes do not agree");
  }
  const int64_t rows = count.typed_data()[0];
  if (rows < 0 || rows > max_rows) {
    return Error::InvalidArgument("attention: the count " + std::to_string(rows) + " is out of range");
  }

  return with_elements(pages, [&](auto* pool) {
    using Stored = std::remove_pointer_t<decltype(pool)>;
    const Attention<Stored> problem{
        queries.typed_data(), keys.typed_data(), values.typed_data(), pool, result->typed_data(),
        bounds.typed_data(), lengths.typed_data(), slots.typed_data(), page_tables.typed_data(),
        rows, heads, kv_heads, head_dim, page_size, page_tables.dimensions()[1], scale};
    const Error error = check_rows(problem, tokens, page_tables.dimensions()[0], page_count);
    if (error.failure()) return error;

    const int64_t token_size = heads * head_dim;
    std::fill(problem.result + problem.bounds[rows] * token_size, problem.result + tokens * token_size, 0.0f);
    kernels_dividing(head_dim).of<Stored>().attend(problem);
    return Error::Success();
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_matmul, matmul,
                              ffi::Ffi::Bind()
                                  .Arg<Matrix>()          // x
                                  .Arg<ffi::AnyBuffer>()  // packed
                                  .Arg<Indices>()         // live
                                  .Ret<Matrix>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(podline_attend, attend,
                              ffi::Ffi::Bind()
                                  .Arg<Heads>()           // queries
                                  .Arg<Heads>()           // keys
                                  .Arg<Heads>()           // values
                                  .Arg<ffi::AnyBuffer>()  // pages
                                  .Arg<Indices>()         // count
                                  .Arg<Indices>()         // bounds
                                  .Arg<Indices>()         // lengths
                                  .Arg<Indices>()         // slots
                                  .Arg<Tables>()          // page_tables
                                  .Attr<float>("scale")
                                  .Ret<Heads>()
                                  .Ret<ffi::AnyBuffer>());

extern "C" {

void podline_set_threads(int count) { set_thread_count(count); }

const char* podline_instruction_set() { return current_instruction_set().name; }

bool podline_use_instruction_set(const char* name) { return use_instruction_set(name); }

}  // extern "C"

#pragma GCC visibility pop

}  // namespace podline
