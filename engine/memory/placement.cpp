#include "engine/memory/placement.h"

namespace outrider::engine {
namespace {

std::vector<std::optional<MatrixId>> matrices_of(const AttentionBlock& block) {
  return {block.input.matrix, block.output.matrix,
          block.keys_values ? std::optional(block.keys_values->matrix) : std::nullopt};
}

std::vector<std::optional<MatrixId>> matrices_of(const DeltaNetBlock& block) {
  return {block.input.matrix, block.output.matrix};
}

std::vector<std::optional<MatrixId>> matrices_of(const DenseBlock& block) {
  return {block.gate_up.matrix, block.down.matrix};
}

std::vector<std::optional<MatrixId>> matrices_of(const ExpertsBlock& block) {
  return {block.router, block.gate_up, block.down, block.shared_gate_up, block.shared_down};
}

}  // namespace

Site Placement::site_of(const ModelDescription& model, int stage) const {
  if (stage == kEmbeddingStage) return embeds_on_host ? Site::kHost : Site::kMain;
  const int layer = layer_of_stage(stage);
  const bool has_host_experts = stage == feed_forward_stage(layer) && layer < num_host_expert_layers &&
                                std::holds_alternative<ExpertsBlock>(model.layers[layer].feed_forward);
  return layer < num_host_layers || has_host_experts ? Site::kHost : Site::kMain;
}

std::vector<int> stages_of_matrices(const ModelDescription& model) {
  const int num_layers = static_cast<int>(model.layers.size());
  std::vector<int> stages(model.matrices.size(), mixer_stage(num_layers));
  if (model.embedding != model.head.matrix) stages[static_cast<size_t>(model.embedding)] = kEmbeddingStage;
  const auto enter = [&](const auto& either_block, int stage) {
    for (const auto id : std::visit([](const auto& block) { return matrices_of(block); }, either_block)) {
      if (id) stages[static_cast<size_t>(*id)] = stage;
    }
  };
  for (int layer = 0; layer < num_layers; ++layer) {
    enter(model.layers[layer].mixer, mixer_stage(layer));
    enter(model.layers[layer].feed_forward, feed_forward_stage(layer));
  }
  return stages;
}

}  // namespace outrider::engine
