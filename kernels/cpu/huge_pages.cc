#include "huge_pages.h"

#include <sys/mman.h>

namespace podline {

void use_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t size) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1 on, which older headers lack.
  // A matrix may be smaller than a page, so the pages that it shares with its neighbours count too.
  for (uintptr_t page = address & -kHugePage; page < address + size; page += kHugePage) {
    madvise(reinterpret_cast<void*>(page), kHugePage, kCollapse);
  }
#endif
}

}  // namespace podline
