// The forward pass of a pre-norm decoder, on one backend or split between a GPU and the CPU.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/memory/buffer.h"
#include "engine/memory/plan.h"
#include "engine/models/layer_runner.h"

namespace outrider::engine {

// The keys for Backend::replay above this one are the drafter's, and those below are the decoder's.
inline constexpr int kForwardReplayKey = 0;

// Everything that it is given must outlive it.
class Decoder {
 public:
  // `host_weights` is null unless the plan splits the model.
  Decoder(const ModelDescription& model, const Weights& weights, const Weights* host_weights, const Caches& caches,
          const Plan& plan, Sites sites, Ledger& ledger);

  // Queues the pass over the main backend's current step, which has this layout, and returns where the logits will
  // be. If the model is split, all but the GPU's last stages have then run.
  float* forward(const kernels::StepLayout& layout);

  // A drafter works in them between the target's passes.
  [[nodiscard]] const StepBuffers& buffers() const { return main_.buffers; }
  // These two come before the first pass, which fixes the ops.
  void set_tap(int layer, Tap tap) { taps_.at(layer) = tap; }
  // `upkeep` queues ops at the end of every pass. The normed rows then hold the hidden states after the output norm,
  // and it may overwrite all buffers but the logits.
  void set_upkeep(std::function<void()> upkeep) { upkeep_ = std::move(upkeep); }

  // As in kernels::Region, for the activations.
  void commit() const;

 private:
  // What one site has for its stages.
  struct Station {
    Station(const ModelDescription& model, const Weights& site_weights, const Caches& caches,
            const ActivationsLayout& layout, int max_drafts, kernels::Backend& site_backend, Ledger& ledger);

    kernels::Backend& backend;
    const Weights& weights;
    Buffer activations;
    StepBuffers buffers;
    LayerRunner layers;
  };

  // Consecutive stages on one site. Between two segments the residual stream travels, in FP32.
  struct Segment {
    const Station* station = nullptr;
    int first_stage = 0;
    int end_stage = 0;
  };

  [[nodiscard]] std::vector<Segment> cut_segments() const;
  void move_residual(const Station& from, const Station& to, int num_rows) const;
  void move_layer_inputs(const Station& from, int num_rows) const;
  void run(const Segment& segment, bool is_adapted) const;

  const ModelDescription& model_;
  Placement placement_;
  Station main_;
  std::optional<Station> host_;
  std::vector<Tap> taps_;  // one for each layer; they point into the main site's memory
  std::function<void()> upkeep_;
  std::vector<Segment> segments_;
};

}  // namespace outrider::engine
