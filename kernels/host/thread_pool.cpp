#include "kernels/host/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numeric>
#include <utility>

#include "kernels/host/cores.h"

namespace outrider::kernels {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(300);

// Polls for some microseconds, then offers the core to others in case it is the one that the awaited thread needs.
template <typename Condition>
bool spin_briefly(const Condition& is_met) {
  for (int i = 0; i < 256; ++i) {
    if (is_met()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // "yield" takes no time on a core that has one thread
#endif
  }
  std::this_thread::yield();
  return false;
}

std::vector<int> allowed_processors() {
  std::vector<int> processors;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    processors.resize(std::thread::hardware_concurrency());
    std::iota(processors.begin(), processors.end(), 0);
    return processors;
  }
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &allowed)) processors.push_back(processor);
  }
  return processors;
}

}  // namespace

int usable_cores() {
  int num_cores = count_fast_cores(allowed_processors(), "/sys/devices/system/cpu");
  double quota = 0;  // "max" where there is none, which does not parse
  double period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    num_cores = std::min(num_cores, static_cast<int>(std::ceil(quota / period)));
  }
  return std::max(num_cores, 1);
}

ThreadPool::ThreadPool(int num_threads) {
  const int num_workers = (num_threads > 0 ? num_threads : usable_cores()) - 1;
  try {
    for (int i = 0; i < num_workers; ++i) {
      workers_.emplace_back([this] {
        while (wait_for_tasks()) take_tasks();
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop) {
  if (loop.num_tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < loop.num_tasks; ++task) loop.call(loop.body, task);
    return;
  }
  loop_ = loop;
  num_unfinished_ = loop.num_tasks;
  num_untaken_ = loop.num_tasks;
  if (num_sleeping_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  take_tasks();
  while (!spin_briefly([this] { return num_unfinished_ == 0; })) {
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks() {
  int num_left = num_untaken_;
  while (num_left > 0) {
    if (!num_untaken_.compare_exchange_weak(num_left, num_left - 1)) continue;
    try {
      loop_.call(loop_.body, loop_.num_tasks - num_left);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
    --num_unfinished_;
    num_left = num_untaken_;
  }
}

bool ThreadPool::wait_for_tasks() {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin_briefly([this] { return num_untaken_ > 0; })) return true;
  }
  std::unique_lock lock(mutex_);
  ++num_sleeping_;
  // Any wake-up leads back to spinning: even if this loop is over by now, the next one is near.
  if (!stopping_ && num_untaken_ == 0) wake_.wait(lock);
  --num_sleeping_;
  return !stopping_;
}

}  // namespace outrider::kernels
