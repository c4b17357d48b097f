// Where threads run and weights lie. Linux takes milliseconds to correct a thread's bad placement, and a kernel
// lasts microseconds. Every move of a thread is a nudge: afterwards it may again use all of the process's CPUs.
// On other systems nothing is moved.
#pragma once

#include <sys/types.h>
#include <time.h>

#include <cstdint>

namespace podline {

struct alignas(8) Thread {  // so that it is atomic without a lock
  pid_t id = 0;  // 0 for one that is never moved
  clockid_t clock{};
};

int usable_cpus();

int current_cpu();

Thread current_thread();

// Moves the calling thread elsewhere if it is on `cpu`.
void move_off(int cpu);

// If `thread` is not running, moves it to the caller's CPU, which the caller should then give up.
bool pull_if_stalled(Thread thread);

// Asks the system to move this memory to huge pages now. It may decline.
void use_huge_pages(uintptr_t address, uintptr_t size);

}  // namespace podline
