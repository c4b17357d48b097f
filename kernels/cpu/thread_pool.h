// The threads that the kernels share.
#pragma once

#include <cstdint>

namespace podline {

// 0 restores the default: the CPUs in the process's affinity mask when work next arrives.
void set_thread_count(int count);

// Room for `count` floats that is this thread's own, until its next call.
float* scratch(int64_t count);

using TaskFunction = void (*)(const void* context, int64_t task);
void run_tasks(int64_t count, TaskFunction function, const void* context);

// Calls `body(task)` once for each task below `count`. A thread mostly gets consecutive tasks.
// Any thread may call this: while the pool is taken, a second caller does its tasks alone.
template <typename Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); }, &body);
}

}  // namespace podline
