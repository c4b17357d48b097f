// Chooses among the instruction sets that this CPU can run.
#pragma once

#include <atomic>
#include <iterator>
#include <string_view>

#include "kernels.h"

namespace podline {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  const IntegerKernels* integer_kernels;
  bool is_supported;
};

// From the narrowest vectors to the widest.
inline const InstructionSet kInstructionSets[] = {
    {"baseline", &baseline::kKernels, nullptr, true},
#ifdef __x86_64__
    {"avx2", &avx2::kKernels, &avx2::kIntegerKernels,
     __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
    {"avx512", &avx512::kKernels, &avx2::kIntegerKernels, __builtin_cpu_supports("avx512f") != 0},
#endif
};

// The widest that is supported, unless a test has chosen another.
inline std::atomic<const InstructionSet*> current_set = [] {
  const InstructionSet* set = std::end(kInstructionSets) - 1;
  while (!set->is_supported) --set;
  return set;
}();

// False if the CPU lacks it.
inline bool use_instruction_set(std::string_view name) {
  for (const InstructionSet& set : kInstructionSets) {
    if (name == set.name && set.is_supported) current_set = &set;
  }
  return name == current_set.load()->name;
}

// The widest kernels, up to the current ones, whose vectors divide `size`, a multiple of 4.
inline const Kernels& kernels_dividing(int64_t size) {
  const InstructionSet* set = current_set;
  while (size % set->kernels->lanes != 0) --set;
  return *set->kernels;
}

}  // namespace podline
