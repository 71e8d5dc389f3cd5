// Sampling on the device. Requests and results pass through page-locked memory that the kernels reach directly.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {

class Sampler {
 public:
  static size_t scratch_bytes(const StepLimits& limits);
  static size_t staging_bytes(const StepLimits& limits);

  explicit Sampler(const StepLimits& limits);

  // Ends a step; see Backend::sample and Backend::collect.
  void launch(StepContext& step, float* logits, std::span<const SampleRequest> requests);
  [[nodiscard]] std::vector<SampleResult> collect();

  struct Row;
  struct Result;

 private:
  struct Mailbox {
    Row* rows = nullptr;
    Result* results = nullptr;
    TokenAdjustment* adjustments = nullptr;
    uint32_t* masks = nullptr;
    size_t num_rows = 0;
    OwnedEvent done;
  };

  static Mailbox carve_mailbox(const StepLimits& limits, Carver& carver);

  PinnedBytes pinned_;
  std::array<Mailbox, kMaxQueuedSteps> mailboxes_;
  size_t num_launched_ = 0;
  size_t num_collected_ = 0;
};

}  // namespace outrider::kernels::cuda
