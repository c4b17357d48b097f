// Chooses among the instruction sets that this CPU can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels.h"

namespace podline {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// From the narrowest vectors to the widest.
const std::vector<InstructionSet>& supported_instruction_sets();

// The widest, unless another was chosen.
const InstructionSet& current_instruction_set();

// False if the CPU lacks it.
bool use_instruction_set(std::string_view name);

// The widest kernels, up to the current ones, whose vectors divide `size`, a multiple of 4.
const Kernels& kernels_dividing(int64_t size);

}  // namespace podline
