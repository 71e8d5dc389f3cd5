#include "engine/models/decoder.h"

#include <cmath>

namespace outrider::engine {
namespace {

constexpr int kForwardReplayKey = 0;

}  // namespace

Decoder::Decoder(const ModelDescription& model, const Weights& weights, const Caches& caches,
                 const ActivationsLayout& layout, kernels::Backend& backend, Ledger& ledger)
    : model_(model),
      weights_(weights),
      caches_(caches),
      backend_(backend),
      activations_(backend, ledger, Purpose::kActivations, layout.num_bytes),
      residual_(reinterpret_cast<float*>(activations_.data() + layout.residual)),
      normed_{activations_.data() + layout.normed},
      projected_{activations_.data() + layout.projected},
      mixed_{activations_.data() + layout.mixed},
      logits_(reinterpret_cast<float*>(activations_.data() + layout.logits)) {}

float* Decoder::forward() {
  backend_.replay(kForwardReplayKey, [this] {
    backend_.embed(weights_[model_.embedding], stream_into(model_.layers.front().mixer_norm));
    run_layers();
    backend_.project_logits(weights_[model_.head.matrix], weights_[model_.head.bias], normed_, logits_);
  });
  return logits_;
}

// Each block reads normed_, adds to the residual, and leaves normed_ ready for the next.
void Decoder::run_layers() {
  const std::vector<LayerDescription>& layers = model_.layers;
  for (size_t i = 0; i < layers.size(); ++i) {
    const LayerDescription& layer = layers[i];
    const VectorId next_norm = i + 1 < layers.size() ? layers[i + 1].mixer_norm : model_.output_norm;
    std::visit([&](const auto& block) { run(block, stream_into(layer.feed_forward_norm)); }, layer.mixer);
    std::visit([&](const auto& block) { run(block, stream_into(next_norm)); }, layer.feed_forward);
  }
}

void Decoder::run(const AttentionBlock& block, const kernels::Stream& next) {
  const RopeDescription& rope = block.rope;
  project(block.input);
  backend_.attention({.shape = block.shape,
                      .input = projected_,
                      .query_norm = weights_[block.query_norm],
                      .key_norm = weights_[block.key_norm],
                      .epsilon = model_.epsilon,
                      .rope = {rope.num_pairs, rope.adjacent_pairs, weights_[rope.frequencies], rope.magnitude},
                      .score_scale = 1 / std::sqrt(static_cast<float>(block.shape.head_size)),
                      .pages = caches_.pages.view(block.cache_index),
                      .output = mixed_});
  project_into_stream(block.output, mixed_, next);
}

void Decoder::run(const DeltaNetBlock& block, const kernels::Stream& next) {
  project(block.input);
  backend_.delta_net({.shape = block.shape,
                      .input = projected_,
                      .conv_weight = weights_[block.conv_weight],
                      .decay_rate = weights_[block.decay_rate],
                      .decay_bias = weights_[block.decay_bias],
                      .norm_weight = weights_[block.norm],
                      .epsilon = model_.epsilon,
                      .states = caches_.slots.view(block.cache_index),
                      .output = mixed_});
  project_into_stream(block.output, mixed_, next);
}

void Decoder::run(const DenseBlock& block, const kernels::Stream& next) {
  project(block.gate_up);
  project_into_stream(block.down, projected_, next);
}

void Decoder::run(const ExpertsBlock& block, const kernels::Stream& next) {
  backend_.experts({.shape = block.shape,
                    .router = &weights_[block.router],
                    .gate_up = &weights_[block.gate_up],
                    .down = &weights_[block.down],
                    .shared_gate_up = weights_[block.shared_gate_up],
                    .shared_down = weights_[block.shared_down],
                    .stream = next});
}

void Decoder::project(const Linear& linear) {
  backend_.project(weights_[linear.matrix], weights_[linear.bias], normed_, projected_);
}

void Decoder::project_into_stream(const Linear& linear, kernels::Activations input, const kernels::Stream& next) {
  backend_.project_into_stream(weights_[linear.matrix], weights_[linear.bias], input, next);
}

kernels::Stream Decoder::stream_into(VectorId norm) const {
  return {residual_, normed_, weights_[norm], model_.epsilon};
}

}  // namespace outrider::engine
