#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "placement.h"

namespace podline {
namespace {

// Long enough to bridge the gap between two kernels of a step, which is shorter than a wake-up.
constexpr std::chrono::microseconds kSpinTime{100};
// How often a waiting thread looks whether the one that it waits for has lost its CPU.
constexpr std::chrono::microseconds kPatience{20};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Where threads wait for a condition on (sequentially consistent) atomics: spinning, then asleep.
class Signal {
 public:
  // While it spins it calls `gives_way` now and then, which returns true to end the spinning.
  template <typename Condition, typename Check>
  void wait(Condition ready, Check gives_way) {
    const auto start = std::chrono::steady_clock::now();
    for (auto checked = start; !ready(); relax()) {
      const auto now = std::chrono::steady_clock::now();
      if (now - checked < kPatience) continue;
      if (gives_way() || now - start >= kSpinTime) return sleep(ready);
      checked = now;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    // A sleeper holds the mutex from its last look at the condition until it can be woken.
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

 private:
  template <typename Condition>
  void sleep(Condition ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Each thread starts on its own share of a job's tasks and then takes from the others' shares,
// so a job ends without a worker that the scheduler has not run.
// A thread that loses its CPU to another process in the middle of a task is given that of one that waits.
class ThreadPool {
 public:
  void resize(int threads) {
    std::lock_guard lock(owner_);
    stopping_ = true;
    job_posted_.notify();
    for (std::thread& worker : workers_) worker.join();
    stopping_ = false;
    workers_.clear();
    shares_.clear();
    wanted_threads_ = threads;
  }

  bool try_run(int64_t count, TaskFunction function, const void* context) {
    std::unique_lock lock(owner_, std::try_to_lock);
    if (!lock) return false;
    if (shares_.empty()) start();

    function_ = function;
    context_ = context;
    const int64_t threads = shares_.size();
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = count * (thread + 1) / threads;
    }
    owner_thread_ = current_thread();
    owner_cpu_.store(current_cpu(), std::memory_order_relaxed);
    open_job_ = ++last_job_;
    job_posted_.notify();
    drain(0);
    open_job_ = kNoJob;
    job_left_.wait([&] { return busy_workers_ == 0; }, [&] { return pull_a_worker(); });
    return true;
  }

 private:
  static constexpr uint64_t kNoJob = 0;

  struct alignas(64) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
    std::atomic<Thread> busy_worker{Thread{}};
  };

  void start() {
    shares_ = std::vector<Share>(wanted_threads_ > 0 ? wanted_threads_ : usable_cpus());
    try {
      for (size_t thread = 1; thread < shares_.size(); ++thread) {
        workers_.emplace_back([this, thread] { work(thread); });
      }
    } catch (const std::system_error&) {
      // The threads that did start take over the remaining shares.
    }
  }

  void work(size_t thread) {
    uint64_t job = kNoJob;
    while (true) {
      const uint64_t done = job;
      const auto has_news = [&] {
        job = open_job_;
        return (job != kNoJob && job != done) || stopping_;
      };
      job_posted_.wait(has_news, [&] {
        join(thread, done, [&] {
          if (pull_if_stalled(owner_thread_)) owner_cpu_.store(current_cpu(), std::memory_order_relaxed);
        });
        return false;
      });
      if (stopping_) return;
      // With no idle CPU, Linux tends to wake a thread on its waker's, where it is of no help.
      move_off(owner_cpu_.load(std::memory_order_relaxed));
      join(thread, job, [&] { drain(thread); });
    }
  }

  // Calls `body` if the job is still open, and keeps its owner from leaving meanwhile.
  template <typename Body>
  void join(size_t thread, uint64_t job, const Body& body) {
    if (job == kNoJob || open_job_ != job) return;
    shares_[thread].busy_worker = current_thread();
    // Checking after signing in means that either the owner waits for us, or we see its job closed.
    ++busy_workers_;
    if (open_job_ == job) body();
    shares_[thread].busy_worker = Thread{};
    if (--busy_workers_ == 0) job_left_.notify();
    move_off(owner_cpu_.load(std::memory_order_relaxed));
  }

  bool pull_a_worker() {
    owner_cpu_.store(current_cpu(), std::memory_order_relaxed);
    for (const Share& share : shares_) {
      if (pull_if_stalled(share.busy_worker)) return true;
    }
    return false;
  }

  void drain(size_t thread) {
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(thread + offset) % shares_.size()];
      for (int64_t task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        function_(context_, task);
      }
    }
  }

  std::mutex owner_;  // Its holder alone writes the fields that are not atomic.
  int wanted_threads_ = 0;
  std::vector<std::thread> workers_;
  std::vector<Share> shares_;
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  Thread owner_thread_;
  uint64_t last_job_ = kNoJob;

  alignas(64) std::atomic<uint64_t> open_job_{kNoJob};
  std::atomic<int> owner_cpu_{-1};
  std::atomic<int> busy_workers_{0};
  std::atomic<bool> stopping_{false};
  Signal job_posted_;
  Signal job_left_;
};

ThreadPool& pool() {
  // Never destroyed: XLA's threads may still be in a kernel when the process exits.
  static ThreadPool* const instance = new ThreadPool;
  return *instance;
}

}  // namespace

void set_thread_count(int count) { pool().resize(count); }

float* scratch(int64_t count) {
  struct alignas(64) Line {
    float numbers[16];
  };
  thread_local std::vector<Line> lines;
  if (const size_t needed = count / 16 + 1; lines.size() < needed) lines = std::vector<Line>(needed);
  return lines[0].numbers;
}

void run_tasks(int64_t count, TaskFunction function, const void* context) {
  if (count > 1 && pool().try_run(count, function, context)) return;
  for (int64_t task = 0; task < count; ++task) function(context, task);
}

}  // namespace podline
