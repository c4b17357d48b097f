// The rules of kernels/recurrent/rule.py. Part of generic.h.
//
// It goes token by token even in a prompt: chunks would save no arithmetic, and a strip of the state's
// columns, which depend on no others, stays in the cache. So a token's result is the same in any step.

// Columns `first` onwards of one value head, through the segments of one row.
template <Rule kRule, int kVectors>
void run_strip(const Recurrence& problem, int64_t first_segment, int64_t head, int64_t first) {
  constexpr int kWidth = kVectors * kLanes;
  const int64_t key_dim = problem.key_dim, value_dim = problem.value_dim;
  const auto stored = [&](int64_t state) {
    return problem.matrices + (state * problem.value_heads + head) * key_dim * value_dim + first;
  };
  float* const running = scratch(key_dim * kWidth);
  const int32_t source = problem.sources[first_segment];
  if (source == 0) std::fill_n(running, key_dim * kWidth, 0.0f);
  const float* state = source ? stored(source) : running;
  int64_t stride = source ? value_dim : kWidth, segment = first_segment;

  do {
    for (int64_t token = problem.bounds[segment], end = problem.bounds[segment + 1]; token < end; ++token) {
      const int64_t line = token * problem.value_heads + head;
      const float* const key = problem.keys + line / problem.values_per_key * key_dim;
      const float* const query = problem.queries + line / problem.values_per_key * key_dim;
      const float* const row_decays = kRule == Rule::kKimiDelta ? problem.decays + line * key_dim : nullptr;

      Floats corrections[kVectors] = {}, results[kVectors] = {}, decays[kVectors];
      for (int64_t k = 0; kRule != Rule::kMamba2 && k < key_dim; ++k) {
        const Floats key_part = splat(kRule == Rule::kKimiDelta ? key[k] * row_decays[k] : key[k]);
        PODLINE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          corrections[v] = multiply_add(key_part, load(state + k * stride + v * kLanes), corrections[v]);
        }
      }
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t column = line * value_dim + first + v * kLanes;
        const Floats value = load(problem.values + column);
        if constexpr (kRule == Rule::kMamba2) {
          decays[v] = load(problem.decays + column), corrections[v] = value * load(problem.rates + column);
        } else {
          decays[v] = splat(kRule == Rule::kKimiDelta ? 1.0f : problem.decays[line]);
          corrections[v] = multiply_add(-decays[v], corrections[v], value) * problem.rates[line];
        }
      }

      const bool stores = token + 1 == end && problem.targets[segment];
      float* const next = stores ? stored(problem.targets[segment]) : running;
      const int64_t next_stride = stores ? value_dim : kWidth;
      for (int64_t k = 0; k < key_dim; ++k) {
        const Floats key_part = splat(key[k]), query_part = splat(query[k]);
        PODLINE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats decay = kRule == Rule::kKimiDelta ? splat(row_decays[k]) : decays[v];
          const Floats entry = multiply_add(key_part, corrections[v], decay * load(state + k * stride + v * kLanes));
          store(next + k * next_stride + v * kLanes, entry);
          results[v] = multiply_add(query_part, entry, results[v]);
        }
      }
      PODLINE_UNROLL
      for (int v = 0; v < kVectors; ++v) store(problem.result + line * value_dim + first + v * kLanes, results[v]);
      state = next, stride = next_stride;
    }
  } while (++segment < problem.count && problem.sources[segment] == kGoOn);
}

template <Rule kRule>
void run_rows(const Recurrence& problem) {
  std::vector<int64_t> rows;  // their first segments
  for (int64_t segment = 0; segment < problem.count; ++segment) {
    if (problem.sources[segment] != kGoOn) rows.push_back(segment);
  }
  // A thread gets consecutive tasks, and so a share of every row, however long.
  parallel_for(problem.value_heads * rows.size(), [&](int64_t task) {
    const int64_t head = task / rows.size(), row = rows[task % rows.size()];
    int64_t first = 0;
    for (; first + 4 * kLanes <= problem.value_dim; first += 4 * kLanes) {
      run_strip<kRule, 4>(problem, row, head, first);
    }
    for (; first < problem.value_dim; first += kLanes) run_strip<kRule, 1>(problem, row, head, first);
  });
}

void recur(const Recurrence& problem) {
  if (problem.rule == Rule::kGatedDelta) run_rows<Rule::kGatedDelta>(problem);
  else if (problem.rule == Rule::kKimiDelta) run_rows<Rule::kKimiDelta>(problem);
  else run_rows<Rule::kMamba2>(problem);
}
