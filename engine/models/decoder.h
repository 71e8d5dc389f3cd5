// The forward pass of a pre-norm decoder.
#pragma once

#include <functional>
#include <vector>

#include "engine/memory/buffer.h"
#include "engine/memory/plan.h"
#include "engine/models/layer_runner.h"

namespace outrider::engine {

// The keys for Backend::replay above this one are the drafter's.
inline constexpr int kForwardReplayKey = 0;

// Everything that it is given must outlive it.
class Decoder {
 public:
  Decoder(const ModelDescription& model, const Weights& weights, const Caches& caches, const Plan& plan,
          kernels::Backend& backend, Ledger& ledger);

  // Queues the pass over the backend's current step, and returns where the logits will be.
  float* forward();

  // A drafter works in them between the target's passes.
  [[nodiscard]] const StepBuffers& buffers() const { return buffers_; }
  // These two come before the first pass, which fixes the ops.
  void set_tap(int layer, Tap tap) { taps_.at(layer) = tap; }
  // `upkeep` queues ops at the end of every pass. The normed rows then hold the hidden states after the output norm,
  // and it may overwrite all buffers but the logits.
  void set_upkeep(std::function<void()> upkeep) { upkeep_ = std::move(upkeep); }

 private:
  const ModelDescription& model_;
  const Weights& weights_;
  kernels::Backend& backend_;
  Buffer activations_;
  StepBuffers buffers_;
  LayerRunner layers_;
  std::vector<Tap> taps_;  // one for each layer
  std::function<void()> upkeep_;
};

}  // namespace outrider::engine
