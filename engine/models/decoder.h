// The forward pass of a pre-norm decoder.
#pragma once

#include "engine/cache/item_pool.h"
#include "engine/memory/buffer.h"
#include "engine/memory/plan.h"
#include "engine/models/description.h"
#include "engine/models/weights.h"

namespace outrider::engine {

// Everything that it is given must outlive it.
class Decoder {
 public:
  Decoder(const ModelDescription& model, const Weights& weights, const Caches& caches, const ActivationsLayout& layout,
          kernels::Backend& backend, Ledger& ledger);

  // Queues the pass over the backend's current step, and returns where the logits will be.
  float* forward();

 private:
  void run_layers();
  void run(const AttentionBlock& block, const kernels::Stream& next);
  void run(const DeltaNetBlock& block, const kernels::Stream& next);
  void run(const DenseBlock& block, const kernels::Stream& next);
  void run(const ExpertsBlock& block, const kernels::Stream& next);

  void project(const Linear& linear);
  void project_into_stream(const Linear& linear, kernels::Activations input, const kernels::Stream& next);
  // The residual stream, to be followed by this norm.
  [[nodiscard]] kernels::Stream stream_into(VectorId norm) const;

  const ModelDescription& model_;
  const Weights& weights_;
  const Caches& caches_;
  kernels::Backend& backend_;
  Buffer activations_;
  float* residual_;
  kernels::Activations normed_;
  kernels::Activations projected_;
  kernels::Activations mixed_;
  float* logits_;
};

}  // namespace outrider::engine
