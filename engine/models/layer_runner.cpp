#include "engine/models/layer_runner.h"

#include <cmath>

namespace outrider::engine {

using OpKind = kernels::AdaptedProductOp::Kind;

LayerRunner LayerRunner::with_adapters() const {
  LayerRunner runner = *this;
  runner.applies_adapters_ = true;
  return runner;
}

bool LayerRunner::try_adapted(const Linear& linear, kernels::AdaptedProductOp op) const {
  if (!applies_adapters_) return false;
  op.adapters = op.kind == OpKind::kEmbed ? weights_.adapters().of_embedding() : weights_.adapters().of(linear.matrix);
  if (op.adapters == nullptr) return false;
  op.matrix = &weights_[linear.matrix];
  op.bias = weights_[linear.bias];
  backend_.project_adapted(op);
  return true;
}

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

kernels::Stream LayerRunner::with_raw_rows(kernels::Stream stream) const {
  stream.tap = buffers_.mixed;
  stream.tap_stride = model_.width;
  return stream;
}

void LayerRunner::embed(std::span<const Tap> taps) const {
  kernels::Stream stream = stream_into_layer(0, taps);
  stream.gain = model_.embedding_gain;
  if (try_adapted({model_.embedding}, {.kind = OpKind::kEmbed, .stream = stream})) return;
  backend_.embed(weights_[model_.embedding], stream);
}

void LayerRunner::make_layer_inputs() const {
  const std::optional<LayerInputs>& inputs = model_.layer_inputs;
  if (!inputs) return;
  backend_.normalize(with_raw_rows(stream_into_layer(0)), model_.width);
  project(inputs->projection, buffers_.mixed, buffers_.layer_inputs);
  backend_.mix_layer_inputs({.table = &weights_[inputs->table],
                             .rows = buffers_.layer_inputs,
                             .slice_width = inputs->slice_width,
                             .projection_gain = 1 / std::sqrt(static_cast<float>(model_.width)),
                             .norm_weight = weights_[inputs->norm],
                             .epsilon = model_.epsilon});
}

void LayerRunner::project_logits() const {
  if (!try_adapted(model_.head,
                   {.kind = OpKind::kProjectLogits, .input = buffers_.normed, .logits = buffers_.logits})) {
    backend_.project_logits(weights_[model_.head.matrix], weights_[model_.head.bias], buffers_.normed, buffers_.logits);
  }
  if (model_.logit_cap > 0) backend_.cap_logits(buffers_.logits, model_.vocab_size, model_.logit_cap);
}

// Each block reads the normed rows, adds to the residual, and leaves the normed rows ready for the next.
void LayerRunner::run_layers(std::span<const Tap> taps) const {
  for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
    run_mixer(layer);
    run_feed_forward(layer, taps);
  }
}

void LayerRunner::run_mixer(size_t layer) const {
  kernels::Stream next = stream_into(model_.layers[layer].feed_forward_norm);
  next.branch_norm = weights_[model_.layers[layer].mixer_output_norm];
  std::visit([&](const auto& block) { run(block, next); }, model_.layers[layer].mixer);
}

void LayerRunner::run_feed_forward(size_t layer, std::span<const Tap> taps) const {
  const LayerDescription& description = model_.layers[layer];
  kernels::Stream last = stream_into_layer(layer + 1, taps);
  last.scale = weights_[description.scale];
  kernels::Stream next = description.layer_input ? with_raw_rows(stream_into_layer(layer + 1)) : last;
  next.branch_norm = weights_[description.feed_forward_output_norm];
  std::visit([&](const auto& block) { run(block, next); }, description.feed_forward);
  if (description.layer_input) add_layer_input(*description.layer_input, layer, last);
}

void LayerRunner::add_layer_input(const LayerInputBlock& block, size_t layer, kernels::Stream next) const {
  const int slice_width = model_.spec(block.gate.matrix).num_outputs();
  const size_t slice_bytes = dtype_bytes(backend_.activation_type(), slice_width);
  project(block.gate, buffers_.mixed, buffers_.projected);
  backend_.activate({.activation = kernels::Activation::kGelu,
                     .rows = buffers_.projected,
                     .width = slice_width,
                     .factors = {static_cast<std::byte*>(buffers_.layer_inputs.data) + layer * slice_bytes},
                     .factor_stride = slice_width * static_cast<int>(model_.layers.size())});
  next.branch_norm = weights_[block.output_norm];
  project_into_stream(block.output, buffers_.projected, next);
}

void LayerRunner::write_cache(const AttentionBlock& block) const { backend_.attention(begin_attention(block)); }

kernels::AttentionOp LayerRunner::begin_attention(const AttentionBlock& block) const {
  const RopeDescription& rope = block.rope;
  if (block.keys_values) project(*block.keys_values, buffers_.normed, buffers_.keys_values);
  return {.shape = block.shape,
          .query_norm = weights_[block.query_norm],
          .key_norm = weights_[block.key_norm],
          .epsilon = block.head_norm_epsilon,
          .rope = {rope.num_pairs, rope.adjacent_pairs, weights_[rope.frequencies], rope.magnitude},
          .score_scale = block.score_scale,
          .pages = (block.has_ring() ? caches_.slots : caches_.pages).view(block.cache_index),
          .keys_values = block.keys_values ? buffers_.keys_values : kernels::Activations{},
          .norms_values = block.norms_values};
}

void LayerRunner::run(const AttentionBlock& block, const kernels::Stream& next) const {
  project(block.input, buffers_.normed, buffers_.projected);
  kernels::AttentionOp op = begin_attention(block);
  op.input = buffers_.projected;
  op.output = buffers_.mixed;
  op.window = block.window;
  op.sees_whole_run = block.sees_whole_run;
  op.sinks = weights_[block.sinks];
  op.reads_only = block.reads_only;
  op.sees_only_earlier = block.sees_only_earlier;
  backend_.attention(op);
  project_into_stream(block.output, buffers_.mixed, next);
}

void LayerRunner::run(const DeltaNetBlock& block, const kernels::Stream& next) const {
  kernels::DeltaNetShape shape = block.shape;
  shape.max_drafts = max_drafts_;
  project(block.input, buffers_.normed, buffers_.projected);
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
  project(block.gate_up, buffers_.normed, buffers_.projected);
  if (model_.encoder) {
    backend_.activate(
        {model_.encoder->activation, buffers_.projected, model_.spec(block.gate_up.matrix).num_outputs()});
  }
  project_into_stream(block.down, buffers_.projected, next);
}

void LayerRunner::run(const ExpertsBlock& block, const kernels::Stream& next) const {
  const kernels::ExpertsOp op{.shape = block.shape,
                              .router = &weights_[block.router],
                              .gate_up = &weights_[block.gate_up],
                              .down = &weights_[block.down],
                              .shared_gate_up = weights_[block.shared_gate_up],
                              .shared_down = weights_[block.shared_down],
                              .stream = next,
                              .router_bias = weights_[block.router_bias],
                              .gate_up_bias = weights_[block.gate_up_bias],
                              .down_bias = weights_[block.down_bias],
                              .expert_scales = weights_[block.expert_scales],
                              .adapters = applies_adapters_ ? weights_.adapters().of(block) : nullptr};
  if (block.branch) return run_beside(*block.branch, op, next);
  backend_.experts(op);
}

// The two branches meet in a second stream, whose normed rows nothing reads.
void LayerRunner::run_beside(const DenseBranch& branch, kernels::ExpertsOp experts, const kernels::Stream& next) const {
  const auto into_branches = [&](VectorId branch_norm, bool replaces) {
    kernels::Stream stream = stream_into(branch_norm);
    stream.residual = buffers_.branches;
    stream.replaces = replaces;
    stream.branch_norm = weights_[branch_norm];
    return stream;
  };
  run(branch.dense, into_branches(branch.dense_output_norm, /*replaces=*/true));

  kernels::Stream for_router = stream_into(branch.router_norm);
  for_router.normed = buffers_.mixed;
  backend_.normalize(for_router, model_.width);
  backend_.normalize(stream_into(branch.experts_input_norm), model_.width);
  experts.router_input = for_router.normed;
  experts.stream = into_branches(branch.experts_output_norm, /*replaces=*/false);
  backend_.experts(experts);
  backend_.add_to_stream(buffers_.branches, next, model_.width);
}

void LayerRunner::project(const Linear& linear, kernels::Activations input, kernels::Activations output) const {
  if (try_adapted(linear, {.kind = OpKind::kProject, .input = input, .output = output})) return;
  backend_.project(weights_[linear.matrix], weights_[linear.bias], input, output);
}

void LayerRunner::project_into_stream(const Linear& linear, kernels::Activations input,
                                      const kernels::Stream& next) const {
  if (try_adapted(linear, {.kind = OpKind::kProjectIntoStream, .input = input, .stream = next})) return;
  backend_.project_into_stream(weights_[linear.matrix], weights_[linear.bias], input, next);
}

}  // namespace outrider::engine
