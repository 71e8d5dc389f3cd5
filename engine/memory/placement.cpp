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
  std::vector<std::optional<MatrixId>> ids{block.router, block.gate_up, block.down, block.shared_gate_up,
                                           block.shared_down};
  if (block.branch) ids.insert(ids.end(), {block.branch->dense.gate_up.matrix, block.branch->dense.down.matrix});
  return ids;
}

}  // namespace

Site Placement::site_of(const ModelDescription& model, int stage) const {
  if (stage == kEmbeddingStage) return embeds_on_host ? Site::kHost : Site::kMain;
  if (stage == kLayerInputsStage) return embeds_on_host || makes_layer_inputs_on_host ? Site::kHost : Site::kMain;
  int layer = layer_of_stage(stage);
  if (stage == mixer_stage(layer) && layer < std::ssize(model.layers)) {
    const auto* attention = std::get_if<AttentionBlock>(&model.layers[layer].mixer);
    if (attention != nullptr && attention->reads_only) layer = attention->cache_layer;
  }
  const bool has_host_experts = stage == feed_forward_stage(layer) && layer < num_host_expert_layers &&
                                std::holds_alternative<ExpertsBlock>(model.layers[layer].feed_forward);
  return layer < num_host_layers || has_host_experts ? Site::kHost : Site::kMain;
}

std::vector<int> stages_of_matrices(const ModelDescription& model) {
  const int num_layers = static_cast<int>(model.layers.size());
  std::vector<int> stages(model.matrices.size(), mixer_stage(num_layers));
  const auto stage_of = [&](MatrixId id) -> int& { return stages[static_cast<size_t>(id)]; };
  if (model.embedding != model.head.matrix) stage_of(model.embedding) = kEmbeddingStage;
  if (const auto& inputs = model.layer_inputs) {
    stage_of(inputs->table) = stage_of(inputs->projection.matrix) = kLayerInputsStage;
  }
  const auto enter = [&](const auto& either_block, int stage) {
    for (const auto id : std::visit([](const auto& block) { return matrices_of(block); }, either_block)) {
      if (id) stage_of(*id) = stage;
    }
  };
  for (int layer = 0; layer < num_layers; ++layer) {
    enter(model.layers[layer].mixer, mixer_stage(layer));
    enter(model.layers[layer].feed_forward, feed_forward_stage(layer));
    if (const auto& block = model.layers[layer].layer_input) {
      stage_of(block->gate.matrix) = stage_of(block->output.matrix) = feed_forward_stage(layer);
    }
  }
  return stages;
}

}  // namespace outrider::engine
