#include "dispatch.h"

#include <atomic>

namespace podline {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets{{"baseline", &baseline::kKernels}};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back({"avx2", &avx2::kKernels});
    if (__builtin_cpu_supports("avx512f")) sets.push_back({"avx512", &avx512::kKernels});
  }
#endif
  return sets;
}

std::atomic<const InstructionSet*> chosen{nullptr};

}  // namespace

const std::vector<InstructionSet>& supported_instruction_sets() {
  static const auto* const sets = new std::vector(detect());  // Outlives kernels that run during exit.
  return *sets;
}

const InstructionSet& current_instruction_set() {
  const InstructionSet* set = chosen;
  return set ? *set : supported_instruction_sets().back();
}

bool use_instruction_set(std::string_view name) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (name == set.name) {
      chosen = &set;
      return true;
    }
  }
  return false;
}

const Kernels& kernels_dividing(int64_t size) {
  const InstructionSet* set = &current_instruction_set();
  while (size % set->kernels->lanes != 0) --set;
  return *set->kernels;
}

}  // namespace podline
