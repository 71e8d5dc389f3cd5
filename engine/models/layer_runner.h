// Queues the ops of a network's layers. The target has one, and so has a drafter.
#pragma once

#include <cstddef>
#include <span>

#include "engine/cache/item_pool.h"
#include "engine/models/description.h"
#include "engine/models/weights.h"

namespace outrider::engine {

// Where ActivationsLayout's offsets lie on the device.
struct StepBuffers {
  float* residual = nullptr;
  kernels::Activations normed;
  kernels::Activations projected;
  kernels::Activations mixed;
  kernels::Activations keys_values;
  float* logits = nullptr;
  float* branches = nullptr;
  kernels::Activations layer_inputs;
};

// Where to copy the residual stream that enters a layer, as in kernels::Stream.
struct Tap {
  kernels::Activations rows;
  int stride = 0;
};

// Everything that it is given must outlive it.
class LayerRunner {
 public:
  // `max_drafts` is the plan's.
  LayerRunner(const ModelDescription& model, const Weights& weights, const Caches& caches, const StepBuffers& buffers,
              int max_drafts, kernels::Backend& backend)
      : model_(model),
        weights_(weights),
        caches_(caches),
        buffers_(buffers),
        max_drafts_(max_drafts),
        backend_(backend) {}

  // A runner for steps that have adapter scales.
  [[nodiscard]] LayerRunner with_adapters() const;

  // The residual stream, to be followed by this norm.
  [[nodiscard]] kernels::Stream stream_into(VectorId norm) const;
  // The same for what enters a layer; one past the last is the output norm. `taps` has one for each layer, or none.
  [[nodiscard]] kernels::Stream stream_into_layer(size_t layer, std::span<const Tap> taps = {}) const;

  // Leaves the stream into the first layer.
  void embed(std::span<const Tap> taps) const;
  // Makes the layers' own inputs, if the model has them, from the residual that `embed` left.
  void make_layer_inputs() const;
  // From the normed rows out of the last layer.
  void project_logits() const;

  // Takes the stream into the first layer, and leaves the stream out of the last.
  void run_layers(std::span<const Tap> taps = {}) const;
  // These two are the halves of one layer.
  void run_mixer(size_t layer) const;
  void run_feed_forward(size_t layer, std::span<const Tap> taps) const;
  // Caches the keys and values that a block makes of the normed rows, and does no more. It needs its `keys_values`.
  void write_cache(const AttentionBlock& block) const;

 private:
  void run(const AttentionBlock& block, const kernels::Stream& next) const;
  void run(const DeltaNetBlock& block, const kernels::Stream& next) const;
  void run(const DenseBlock& block, const kernels::Stream& next) const;
  void run(const ExpertsBlock& block, const kernels::Stream& next) const;
  void run_beside(const DenseBranch& branch, kernels::ExpertsOp experts, const kernels::Stream& next) const;
  void add_layer_input(const LayerInputBlock& block, size_t layer, kernels::Stream next) const;
  // `stream`, with a tap that copies the residual to the mixed rows.
  [[nodiscard]] kernels::Stream with_raw_rows(kernels::Stream stream) const;

  // Queues the projection of separate keys and values, if any, and returns the op without input and output.
  [[nodiscard]] kernels::AttentionOp begin_attention(const AttentionBlock& block) const;
  void project(const Linear& linear, kernels::Activations input, kernels::Activations output) const;
  void project_into_stream(const Linear& linear, kernels::Activations input, const kernels::Stream& next) const;
  // Queues the op with the matrix's adapters, if it has any and they apply.
  [[nodiscard]] bool try_adapted(const Linear& linear, kernels::AdaptedProductOp op) const;

  const ModelDescription& model_;
  const Weights& weights_;
  const Caches& caches_;
  StepBuffers buffers_;
  int max_drafts_;
  kernels::Backend& backend_;
  bool applies_adapters_ = false;
};

}  // namespace outrider::engine
