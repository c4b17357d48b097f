// What a matmul does to its input before, and to its sums after: see kernels/fusion.py. Part of generic.h.

// Fewer numbers than this are normalized or rounded sooner than another thread could join in.
constexpr int64_t kInputTaskSize = 16 << 10;

PODLINE_OUTLINE float* normalize_token(const float* x, int64_t size, const Fusion& fusion, float* target) {
  const int64_t whole = size / kLanes * kLanes;
  Floats squares{};
  for (int64_t d = 0; d < whole; d += kLanes) squares = multiply_add(load(x + d), load(x + d), squares);
  float total = sum_of_lanes(squares);
  for (int64_t d = whole; d < size; ++d) total += x[d] * x[d];

  const float factor = 1 / __builtin_sqrtf(total / size + fusion.norm_eps);
  for (int64_t d = 0; d < size; ++d) target[d] = x[d] * factor * fusion.norm_gains[d];
  return target;
}

template <typename Body>
void for_each_token(int64_t tokens, int64_t size, const Body& body) {
  const int64_t tasks = ceil_div(tokens * size, kInputTaskSize);
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t token = tokens * task / tasks; token < tokens * (task + 1) / tasks; ++token) body(token);
  });
}

// Both activations are x * sigmoid(z).
PODLINE_INLINE Floats activate(Floats x, Gate gate) {
  const Floats z = gate == Gate::kSilu ? x : x * multiply_add(x * x, splat(0.071354816f), splat(1.59576912f));
  const Floats small = exp2(max(z, -z) * -kLog2E);
  return x * (z < 0 ? small : splat(1)) / (1 + small);
}

// Writes one token's `width` results from `offset` on. `sums` is a panel's, and with a gate `values` too.
PODLINE_OUTLINE void finish_panel(float* sums, const float* values, const Fusion& fusion, float* result,
                                  int64_t offset, int64_t width) {
  if (fusion.gate != Gate::kNone) {
    PODLINE_UNROLL
    for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
      store(sums + lane, activate(load(sums + lane), fusion.gate) * load(values + lane));
    }
  }
  const float* residual = fusion.residual;
  int64_t lane = 0;
  for (; lane + kLanes <= width; lane += kLanes, offset += kLanes) {
    store(result + offset, residual ? load(sums + lane) + load(residual + offset) : load(sums + lane));
  }
  for (; lane < width; ++lane, ++offset) {
    result[offset] = residual ? sums[lane] + residual[offset] : sums[lane];
  }
}
