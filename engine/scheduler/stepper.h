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
  // Queues the model's pass over the backend's current step, which has this layout. Returns where the logits will be.
  using Forward = std::function<float*(const kernels::StepLayout&)>;

  // `waits_for_host` where the CPU runs a part of the pass, so that it does not return before most of it has run.
  Stepper(kernels::Backend& backend, Forward forward, bool waits_for_host = false)
      : backend_(backend), forward_(std::move(forward)), waits_for_host_(waits_for_host) {}

  [[nodiscard]] kernels::Backend& backend() const { return backend_; }
  // A second step only pays where the device can work on the first meanwhile.
  [[nodiscard]] int max_queued_steps() const {
    return backend_.is_asynchronous() && !waits_for_host_ ? kernels::kMaxQueuedSteps : 1;
  }

  // A step is launched in two halves, so that token masks can be worked out while its pass runs.
  void begin(const kernels::StepLayout& layout) {
    backend_.set_step(layout);
    logits_ = forward_(layout);
  }
  void sample(std::span<const kernels::SampleRequest> samples) { backend_.sample(logits_, samples); }

  void launch(const kernels::StepLayout& layout, std::span<const kernels::SampleRequest> samples) {
    begin(layout);
    sample(samples);
  }

  // Waits for the oldest step launched.
  std::vector<kernels::SampleResult> collect() { return backend_.collect(); }

 private:
  kernels::Backend& backend_;
  Forward forward_;
  bool waits_for_host_;
  float* logits_ = nullptr;
};

}  // namespace outrider::engine
