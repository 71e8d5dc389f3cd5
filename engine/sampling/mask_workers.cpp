#include "engine/sampling/mask_workers.h"

#include <algorithm>

namespace outrider::engine {

void MaskWorkers::run(std::span<const MaskTask> tasks) {
  constexpr int kMaxThreads = 8;
  const auto run_one = [&](int index) {
    const auto start = std::chrono::steady_clock::now();
    tasks[index].filter->restrict(tasks[index].requests, tasks[index].drafts);
    if (index == 0) last_task_time_ = std::chrono::steady_clock::now() - start;
  };
  for (; !tasks.empty(); tasks = tasks.subspan(1)) {
    if (tasks.size() > 1 && last_task_time_ * std::ssize(tasks) >= min_shared_time_) {
      if (!pool_) pool_ = std::make_unique<kernels::ThreadPool>(std::min(kernels::usable_cores(), kMaxThreads));
      return pool_->for_each(static_cast<int>(tasks.size()), run_one);
    }
    run_one(0);
  }
}

}  // namespace outrider::engine
