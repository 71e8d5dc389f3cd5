// Qwen2, Qwen2.5 and Qwen3. Their configurations may state a sliding window, but the published models do not use it.
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {

LayerDescription describe_qwen2_layer(HeaderReader& header, int layer) {
  return describe_base_layer(header, layer, {}, /*has_experts=*/false);
}

LayerDescription describe_qwen3_layer(HeaderReader& header, int layer) {
  return describe_base_layer(header, layer, {.head_norms = true}, /*has_experts=*/false);
}

LayerDescription describe_qwen3moe_layer(HeaderReader& header, int layer) {
  return describe_base_layer(header, layer, {.head_norms = true}, /*has_experts=*/true);
}

}  // namespace outrider::engine
