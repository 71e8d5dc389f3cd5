// Works out the masks of a step's sequences, side by side where they are costly.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "engine/sampling/token_filter.h"
#include "kernels/host/thread_pool.h"

namespace outrider::engine {

// The arguments of one TokenFilter::restrict. No two tasks of a step share a filter or a request.
struct MaskTask {
  TokenFilter* filter = nullptr;
  std::span<kernels::SampleRequest> requests;
  std::vector<TokenId> drafts;
};

class MaskWorkers {
 public:
  // Steps whose masks take less than `min_shared_time` in all are not worth waking a thread for.
  explicit MaskWorkers(std::chrono::microseconds min_shared_time = std::chrono::microseconds(400))
      : min_shared_time_(min_shared_time) {}

  void run(std::span<const MaskTask> tasks);

 private:
  std::chrono::microseconds min_shared_time_;
  std::chrono::steady_clock::duration last_task_time_{};  // which foretells that of the next ones
  std::unique_ptr<kernels::ThreadPool> pool_;             // made when first needed
};

}  // namespace outrider::engine
