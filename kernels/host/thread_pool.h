// Threads that share out the tasks of one short loop after another.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace outrider::kernels {

// The physical cores in the process's affinity mask, capped by its cgroup's CPU quota.
int usable_cores();

// A loop never waits for a thread that has not taken one of its tasks, so a busy machine slows it only in proportion.
// Idle threads spin for a moment, since a step's loops come microseconds apart, and then sleep.
class ThreadPool {
 public:
  // The calling thread counts as one. 0 means usable_cores().
  explicit ThreadPool(int num_threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  [[nodiscard]] int num_threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(task) for each task below `num_tasks`, and rethrows an exception from one of them. Loops do not nest.
  template <typename Body>
  void for_each(int num_tasks, const Body& body) {
    run({num_tasks, &body, [](const void* erased, int task) { (*static_cast<const Body*>(erased))(task); }});
  }

 private:
  struct Loop {
    int num_tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task) = nullptr;
  };

  void run(const Loop& loop);
  void take_tasks();
  bool wait_for_tasks();  // false when the pool stops
  void stop();

  Loop loop_;  // a worker reads it only while it holds a task
  alignas(64) std::atomic<int> num_untaken_{0};
  alignas(64) std::atomic<int> num_unfinished_{0};
  std::atomic<int> num_sleeping_{0};
  std::mutex mutex_;  // guards the two members after wake_
  std::condition_variable wake_;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace outrider::kernels
