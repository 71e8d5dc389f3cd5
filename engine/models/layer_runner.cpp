#include "engine/models/layer_runner.h"

namespace outrider::engine {

kernels::Stream LayerRunner::stream_into(VectorId norm) const {
  return {buffers_.residual, buffers_.normed, weights_[norm], model_.epsilon};
}

kernels::Stream LayerRunner::stream_into_layer(size_t layer, std::span<const Tap> taps) const {
  if (layer == model_.layers.size()) return stream_into(model_.output_norm);
  kernels::Stream stream = stream_into(model_.layers[layer].mixer_norm);
  if (!taps.empty()) {
    stream.tap = taps[layer].rows;
    stream.tap_stride = taps[layer].stride;
  }
  return stream;
}

// Each block reads the normed rows, adds to the residual, and leaves the normed rows ready for the next.
void LayerRunner::run_layers(std::span<const Tap> taps) const {
  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    run_mixer(layer);
    run_feed_forward(layer, taps);
  }
}

void LayerRunner::run_mixer(size_t layer) const {
  const kernels::Stream next = stream_into(model_.layers[layer].feed_forward_norm);
  std::visit([&](const auto& block) { run(block, next); }, model_.layers[layer].mixer);
}

void LayerRunner::run_feed_forward(size_t layer, std::span<const Tap> taps) const {
  const kernels::Stream next = stream_into_layer(layer + 1, taps);
  std::visit([&](const auto& block) { run(block, next); }, model_.layers[layer].feed_forward);
}

void LayerRunner::write_cache(const AttentionBlock& block) const { backend_.attention(begin_attention(block)); }

kernels::AttentionOp LayerRunner::begin_attention(const AttentionBlock& block) const {
  const RopeDescription& rope = block.rope;
  if (block.keys_values) project(*block.keys_values, buffers_.keys_values);
  return {.shape = block.shape,
          .query_norm = weights_[block.query_norm],
          .key_norm = weights_[block.key_norm],
          .epsilon = block.head_norm_epsilon,
          .rope = {rope.num_pairs, rope.adjacent_pairs, weights_[rope.frequencies], rope.magnitude},
          .score_scale = block.score_scale,
          .pages = caches_.pages.view(block.cache_index),
          .keys_values = block.keys_values ? buffers_.keys_values : kernels::Activations{}};
}

void LayerRunner::run(const AttentionBlock& block, const kernels::Stream& next) const {
  project(block.input, buffers_.projected);
  kernels::AttentionOp op = begin_attention(block);
  op.input = buffers_.projected;
  op.output = buffers_.mixed;
  op.window = block.window;
  op.sees_whole_run = block.sees_whole_run;
  backend_.attention(op);
  project_into_stream(block.output, buffers_.mixed, next);
}

void LayerRunner::run(const DeltaNetBlock& block, const kernels::Stream& next) const {
  kernels::DeltaNetShape shape = block.shape;
  shape.max_drafts = max_drafts_;
  project(block.input, buffers_.projected);
  backend_.delta_net({.shape = shape,
                      .input = buffers_.projected,
                      .conv_weight = weights_[block.conv_weight],
                      .decay_rate = weights_[block.decay_rate],
                      .decay_bias = weights_[block.decay_bias],
                      .norm_weight = weights_[block.norm],
                      .epsilon = model_.epsilon,
                      .states = caches_.slots.view(block.cache_index),
                      .output = buffers_.mixed});
  project_into_stream(block.output, buffers_.mixed, next);
}

void LayerRunner::run(const DenseBlock& block, const kernels::Stream& next) const {
  project(block.gate_up, buffers_.projected);
  project_into_stream(block.down, buffers_.projected, next);
}

void LayerRunner::run(const ExpertsBlock& block, const kernels::Stream& next) const {
  backend_.experts({.shape = block.shape,
                    .router = &weights_[block.router],
                    .gate_up = &weights_[block.gate_up],
                    .down = &weights_[block.down],
                    .shared_gate_up = weights_[block.shared_gate_up],
                    .shared_down = weights_[block.shared_down],
                    .stream = next});
}

void LayerRunner::project(const Linear& linear, kernels::Activations output) const {
  backend_.project(weights_[linear.matrix], weights_[linear.bias], buffers_.normed, output);
}

void LayerRunner::project_into_stream(const Linear& linear, kernels::Activations input,
                                      const kernels::Stream& next) const {
  backend_.project_into_stream(weights_[linear.matrix], weights_[linear.bias], input, next);
}

}  // namespace outrider::engine
