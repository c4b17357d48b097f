// Weights stream faster from huge pages: the CPU's prefetcher stops at the end of every page.
#pragma once

#include <cstdint>

namespace podline {

// Asks the system to move this memory to huge pages, in place. It may decline, which costs only speed.
void use_huge_pages(uintptr_t address, uintptr_t size);

}  // namespace podline
