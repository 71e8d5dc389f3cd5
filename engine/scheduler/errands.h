// Work that other threads need done on the engine's thread, between steps.
#pragma once

#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace outrider::engine {

class Errands {
 public:
  // Once this is closed, the errand is destroyed without running.
  void post(std::function<void()> errand) {
    const std::lock_guard lock(mutex_);
    if (!is_closed_) errands_.push_back(std::move(errand));
  }

  [[nodiscard]] std::vector<std::function<void()>> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(errands_, {});
  }

  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    errands_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> errands_;
  bool is_closed_ = false;
};

}  // namespace outrider::engine
