// Where threads run and weights lie. Linux takes milliseconds to correct a thread's bad placement, and a kernel
// lasts microseconds. Every move of a thread is a nudge: afterwards it may again use all of the process's CPUs.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace podline {

struct alignas(8) Thread {  // so that it is atomic without a lock
  pid_t id = 0;  // 0 for one that is never moved
  clockid_t clock{};
};

// Empty on failure. A thread's own mask would not do, since another thread may be nudging it just now.
inline cpu_set_t process_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(getpid(), sizeof cpus, &cpus) != 0) CPU_ZERO(&cpus);
  return cpus;
}

// A thread's clock counts nanoseconds, so it differs between any two readings while the thread runs.
inline bool is_stalled(Thread thread) {
  timespec first, second;
  return clock_gettime(thread.clock, &first) == 0 && clock_gettime(thread.clock, &second) == 0 &&
         first.tv_nsec == second.tv_nsec;
}

inline void nudge(pid_t thread, const cpu_set_t& targets) {
  const cpu_set_t all = process_cpus();
  if (CPU_COUNT(&all) > 1 && sched_setaffinity(thread, sizeof targets, &targets) == 0) {
    sched_setaffinity(thread, sizeof all, &all);
  }
}

inline int usable_cpus() {
  const cpu_set_t cpus = process_cpus();
  return std::max(1, CPU_COUNT(&cpus));
}

inline int current_cpu() { return sched_getcpu(); }

inline Thread current_thread() {
  thread_local const Thread thread = [] {
    Thread self{static_cast<pid_t>(syscall(SYS_gettid)), 0};
    // The main thread's mask stands for the process's, so it stays where it is.
    return self.id != getpid() && pthread_getcpuclockid(pthread_self(), &self.clock) == 0 ? self : Thread{};
  }();
  return thread;
}

// Moves the calling thread elsewhere if it is on `cpu`.
inline void move_off(int cpu) {
  if (cpu < 0 || cpu != current_cpu()) return;
  cpu_set_t others = process_cpus();
  CPU_CLR(cpu, &others);
  nudge(0, others);
}

// If `thread` is not running, moves it to the caller's CPU, which the caller should then give up.
inline bool pull_if_stalled(Thread thread) {
  const int cpu = current_cpu();
  if (thread.id == 0 || cpu < 0 || !is_stalled(thread)) return false;
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(cpu, &here);
  nudge(thread.id, here);
  return true;
}

// A CPU's prefetcher stops at the end of every page. The system may decline, which costs only speed.
inline void use_huge_pages(uintptr_t address, uintptr_t size) {
  constexpr uintptr_t kHugePage = 2 << 20;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1 on, which older headers lack.
  // A matrix may be smaller than a page, so the pages that it shares with its neighbours count too.
  for (uintptr_t page = address & -kHugePage; page < address + size; page += kHugePage) {
    madvise(reinterpret_cast<void*>(page), kHugePage, kCollapse);
  }
}

}  // namespace podline
