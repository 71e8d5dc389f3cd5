// Runs steps on a backend.
#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/backend.h"

namespace outrider::engine {

class Stepper {
 public:
  // `forward` queues the model's pass over the backend's current step, and returns where the logits will be.
  Stepper(kernels::Backend& backend, std::function<float*()> forward)
      : backend_(backend), forward_(std::move(forward)) {}

  [[nodiscard]] kernels::Backend& backend() const { return backend_; }
  // A second step only pays where the device can work on the first meanwhile.
  [[nodiscard]] int max_queued_steps() const { return backend_.is_asynchronous() ? kernels::kMaxQueuedSteps : 1; }

  void launch(const kernels::StepLayout& layout, std::span<const kernels::SampleRequest> samples) {
    backend_.set_step(layout);
    backend_.sample(forward_(), samples);
  }

  // Waits for the oldest step launched.
  std::vector<kernels::SampleResult> collect() { return backend_.collect(); }

 private:
  kernels::Backend& backend_;
  std::function<float*()> forward_;
};

}  // namespace outrider::engine
