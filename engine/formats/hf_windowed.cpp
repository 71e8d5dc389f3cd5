#include "engine/formats/hf_windowed.h"

#include <algorithm>
#include <charconv>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "kernels/matrix.h"

namespace outrider::engine {
namespace {

// 1 for each layer that has a window. Without layer_types, the last of every `period` layers has none.
std::vector<int64_t> read_sliding_layers(const HfFields& fields, int num_layers, int period) {
  std::vector<int64_t> slides;
  for (const std::string& type : fields.texts("layer_types")) {
    if (type != "sliding_attention" && type != "full_attention") {
      throw ModelError("layer_types holds " + printable(type) + ", which is not supported");
    }
    slides.push_back(type == "sliding_attention");
  }
  for (int layer = 0; !fields.has("layer_types") && layer < num_layers; ++layer)
    slides.push_back((layer + 1) % period != 0);
  if (std::ssize(slides) != num_layers) throw ModelError("layer_types must list every layer once");
  return slides;
}

struct LayerHeads {
  int head_dim = 0;
  int num_kv_heads = 0;
};

// Newer configurations list the layers that differ, and older ones have two fields for all full layers.
std::vector<LayerHeads> read_layer_heads(const HfFields& fields, const HfConfig& config,
                                         const std::vector<int64_t>& slides) {
  std::vector<LayerHeads> layers(slides.size(), {config.head_dim, config.num_kv_heads});
  if (!fields.has("per_layer_config")) {
    LayerHeads full{fields.count("global_head_dim", 512), config.num_kv_heads};
    if (fields.flag("attention_k_eq_v", false))
      full.num_kv_heads = fields.count("num_global_key_value_heads", full.num_kv_heads);
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      if (slides[layer] == 0) layers[layer] = full;
    }
  }
  const HfFields overrides = fields.object("per_layer_config");
  for (const std::string& index : overrides.names()) {
    size_t layer = layers.size();
    std::from_chars(index.data(), index.data() + index.size(), layer);
    if (layer >= layers.size()) throw ModelError("per_layer_config names " + printable(index) + ", which is no layer");
    const HfFields own = overrides.object(index);
    for (const std::string& name : own.names()) {
      if (name == "head_dim" || name == "num_key_value_heads") continue;
      throw ModelError("per_layer_config sets " + printable(name) + ", which is not supported");
    }
    layers[layer] = {own.count("head_dim", config.head_dim), own.count("num_key_value_heads", config.num_kv_heads)};
  }
  return layers;
}

// Returns the full layers' head size. Within a kind, the tensors' shapes show any layer that has another.
int convert_gemma_heads(const HfFields& fields, HfConfig& config) {
  std::vector<int64_t> slides = read_sliding_layers(fields, config.num_layers, 6);
  slides.back() = 0;  // transformers insists
  const std::vector<LayerHeads> layers = read_layer_heads(fields, config, slides);
  std::vector<int64_t> num_kv_heads(layers.size());
  std::ranges::transform(layers, num_kv_heads.begin(), &LayerHeads::num_kv_heads);
  config.set("attention.head_count_kv", std::move(num_kv_heads));
  for (const std::string key : {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    config.set(key, int64_t{layers.back().head_dim});
    config.set(key + "_swa", int64_t{config.head_dim});
  }
  config.set("attention.sliding_window", int64_t{fields.count("sliding_window", 512)});
  config.set("attention.sliding_window_pattern", std::move(slides));
  return layers.back().head_dim;
}

// In full layers only the first pairs turn. GGUF stops the others with a huge divisor.
void convert_gemma_rope(const HfFields& fields, int full_head_dim, HfConfig& config) {
  constexpr float kStill = 1e30F;
  const HfFields sliding = fields.object("rope_parameters").object("sliding_attention");
  const HfFields full = fields.object("rope_parameters").object("full_attention");
  if (sliding.text("rope_type", "default") != "default" || full.text("rope_type", "proportional") != "proportional") {
    throw ModelError("rope_type must be default for sliding_attention, and proportional for full_attention");
  }
  config.set("rope.freq_base_swa", sliding.number("rope_theta", 1e4));
  config.set("rope.freq_base", full.number("rope_theta", 1e6));
  const double share = full.number("partial_rotary_factor", fields.has("rope_parameters") ? 1 : 0.25);
  if (share > 1) throw ModelError("partial_rotary_factor must be at most 1");
  config.rope_freqs.assign(static_cast<size_t>(share * full_head_dim / 2),
                           static_cast<float>(full.number("factor", 1)));
  config.rope_freqs.resize(full_head_dim / 2, kStill);
}

}  // namespace

void convert_gemma4_config(const HfFields& fields, HfConfig& config) {
  const std::string activation = fields.text("hidden_activation", "gelu_pytorch_tanh");
  if (activation != "gelu_pytorch_tanh") {
    throw ModelError("hidden_activation " + printable(activation) + " is not supported, only gelu_pytorch_tanh");
  }
  if (fields.text("use_bidirectional_attention", "") == "all") {
    throw ModelError("use_bidirectional_attention is supported for images only, not for all tokens");
  }
  convert_gemma_rope(fields, convert_gemma_heads(fields, config), config);
  if (fields.has("final_logit_softcapping"))
    config.set("final_logit_softcapping", fields.number("final_logit_softcapping"));
  config.set("embedding_length_per_layer_input", int64_t{fields.count_from_zero("hidden_size_per_layer_input", 256)});

  const int num_shared = std::min(fields.count_from_zero("num_kv_shared_layers", 0), config.num_layers);
  config.set("attention.shared_kv_layers", int64_t{num_shared});
  const int64_t hidden_width = fields.count("intermediate_size");
  std::vector<int64_t> hidden_widths(config.num_layers - num_shared, hidden_width);
  hidden_widths.resize(config.num_layers, hidden_width * (fields.flag("use_double_wide_mlp", false) ? 2 : 1));
  config.set("feed_forward_length", std::move(hidden_widths));

  if (!fields.flag("enable_moe_block", false)) return;
  config.set_experts(
      fields.count("num_experts"), fields.count("top_k_experts"),
      fields.count(fields.has("expert_intermediate_size") ? "expert_intermediate_size" : "moe_intermediate_size"));
}

void convert_gpt_oss_config(const HfFields& fields, HfConfig& config) {
  if (fields.number("swiglu_limit", kernels::kGateLimit) != kernels::kGateLimit) {
    throw ModelError(concat("a swiglu_limit other than ", kernels::kGateLimit, " is not supported"));
  }
  if (!fields.has("rope_scaling") && !fields.has("rope_parameters")) throw ModelError("rope_parameters is missing");
  config.set("attention.sliding_window", int64_t{fields.count("sliding_window", 128)});
  config.set("attention.sliding_window_pattern", read_sliding_layers(fields, config.num_layers, 2));
  config.set_experts(fields.count("num_local_experts"), fields.count("num_experts_per_tok", 4),
                     fields.count("intermediate_size"));
  config.set("feed_forward_length", int64_t{config.expert_width});
}

}  // namespace outrider::engine
