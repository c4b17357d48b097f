#include "placement.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

namespace podline {

#ifdef __linux__
namespace {

// Empty on failure. A thread's own mask would not do, since another thread may be nudging it just now.
cpu_set_t process_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(getpid(), sizeof cpus, &cpus) != 0) CPU_ZERO(&cpus);
  return cpus;
}

// A thread's clock counts nanoseconds, so it differs between any two readings while the thread runs.
bool is_stalled(Thread thread) {
  timespec first, second;
  return clock_gettime(thread.clock, &first) == 0 && clock_gettime(thread.clock, &second) == 0 &&
         first.tv_nsec == second.tv_nsec;
}

void nudge(pid_t thread, const cpu_set_t& targets) {
  const cpu_set_t all = process_cpus();
  if (CPU_COUNT(&all) > 1 && sched_setaffinity(thread, sizeof targets, &targets) == 0) {
    sched_setaffinity(thread, sizeof all, &all);
  }
}

}  // namespace

int usable_cpus() {
  const cpu_set_t cpus = process_cpus();
  return std::max(1, CPU_COUNT(&cpus));
}

int current_cpu() { return sched_getcpu(); }

Thread current_thread() {
  thread_local const Thread thread = [] {
    Thread self{static_cast<pid_t>(syscall(SYS_gettid)), 0};
    // The main thread's mask stands for the process's, so it stays where it is.
    return self.id != getpid() && pthread_getcpuclockid(pthread_self(), &self.clock) == 0 ? self : Thread{};
  }();
  return thread;
}

void move_off(int cpu) {
  if (cpu < 0 || cpu != current_cpu()) return;
  cpu_set_t others = process_cpus();
  CPU_CLR(cpu, &others);
  nudge(0, others);
}

bool pull_if_stalled(Thread thread) {
  const int cpu = current_cpu();
  if (thread.id == 0 || cpu < 0 || !is_stalled(thread)) return false;
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(cpu, &here);
  nudge(thread.id, here);
  return true;
}

#else

int usable_cpus() { return std::max(1u, std::thread::hardware_concurrency()); }
int current_cpu() { return -1; }
Thread current_thread() { return {}; }
void move_off(int) {}
bool pull_if_stalled(Thread) { return false; }

#endif

}  // namespace podline
