// Llama, Mistral and Mixtral.
#include "engine/concat.h"
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {

LayerDescription describe_llama_layer(HeaderReader& header, int layer) {
  const int64_t window = header.metadata().integer(header.full_key("attention.sliding_window")).value_or(0);
  if (window > 0 && window < header.model().trained_context_tokens) {
    header.refuse_key("attention.sliding_window", concat("is ", window, ", and sliding windows are not supported"));
  }
  const bool has_experts = header.integer("expert_count", {0, kMaxExperts}, 0) > 0;
  // GGUF permutes each head's query and key rows, so that the values which turn together are neighbours.
  return describe_base_layer(header, layer, {.rope_pairs = RopePairs::kAdjacent}, has_experts);
}

}  // namespace outrider::engine
