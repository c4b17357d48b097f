// Which CPU a thread runs on. Linux takes milliseconds to correct a bad placement, and a kernel lasts
// microseconds. Every move here is a nudge: afterwards the thread may again use all of the process's CPUs.
// On other systems nothing is moved.
#pragma once

#include <sys/types.h>
#include <time.h>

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

}  // namespace podline
