// Llama, Mistral and Mixtral.
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {

LayerDescription describe_llama_layer(HeaderReader& header, int layer) {
  int window = header.integer("attention.sliding_window", {0, kMaxTrainedContextTokens}, 0);
  if (window >= header.model().trained_context_tokens) window = 0;
  const bool has_experts = header.integer("expert_count", {0, kMaxExperts}, 0) > 0;
  // GGUF permutes each head's query and key rows, so that the values which turn together are neighbours.
  return describe_base_layer(header, layer, {.rope_pairs = RopePairs::kAdjacent, .window = window}, has_experts);
}

}  // namespace outrider::engine
