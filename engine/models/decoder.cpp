#include "engine/models/decoder.h"

namespace outrider::engine {
namespace {

StepBuffers place_buffers(std::byte* base, const ActivationsLayout& layout) {
  return {.residual = reinterpret_cast<float*>(base + layout.residual),
          .normed = {base + layout.normed},
          .projected = {base + layout.projected},
          .mixed = {base + layout.mixed},
          .keys_values = {base + layout.keys_values},
          .logits = reinterpret_cast<float*>(base + layout.logits)};
}

}  // namespace

Decoder::Decoder(const ModelDescription& model, const Weights& weights, const Caches& caches, const Plan& plan,
                 kernels::Backend& backend, Ledger& ledger)
    : model_(model),
      weights_(weights),
      backend_(backend),
      activations_(backend, ledger, Purpose::kActivations, plan.activations.num_bytes),
      buffers_(place_buffers(activations_.data(), plan.activations)),
      layers_(model, weights, caches, buffers_, plan.drafts.max_drafts, backend),
      taps_(model.layers.size()) {}

float* Decoder::forward() {
  backend_.replay(kForwardReplayKey, [this] {
    backend_.embed(weights_[model_.embedding], layers_.stream_into_layer(0, taps_));
    layers_.run_layers(taps_);
    backend_.project_logits(weights_[model_.head.matrix], weights_[model_.head.bias], buffers_.normed, buffers_.logits);
    if (upkeep_) upkeep_();
  });
  return buffers_.logits;
}

}  // namespace outrider::engine
