// Which backend runs each stage of a model's pass. A stage's weights and state lie with it.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/models/description.h"

namespace outrider::engine {

enum class Site : uint8_t { kMain, kHost };  // as in Sites

// A pass is the embedding, the layers' own inputs (if any), a mixer and a feed-forward block for each layer, and the
// head.
inline constexpr int kEmbeddingStage = 0;
inline constexpr int kLayerInputsStage = 1;
constexpr int mixer_stage(int layer) { return 2 + 2 * layer; }
constexpr int feed_forward_stage(int layer) { return 3 + 2 * layer; }
constexpr int layer_of_stage(int stage) { return stage < mixer_stage(0) ? 0 : (stage - mixer_stage(0)) / 2; }

// The default has everything on the main site.
struct Placement {
  int num_host_layers = 0;         // the first ones
  int num_host_expert_layers = 0;  // so many of the first layers have their experts on the host, whatever their mixers
  bool embeds_on_host = false;
  bool makes_layer_inputs_on_host = false;

  [[nodiscard]] bool is_split() const { return num_host_layers > 0 || num_host_expert_layers > 0; }
  // Attention that reads another layer's cache goes where that is.
  [[nodiscard]] Site site_of(const ModelDescription& model, int stage) const;
};

// For each matrix, the stage that reads it. A tied embedding goes with the head.
std::vector<int> stages_of_matrices(const ModelDescription& model);

}  // namespace outrider::engine
