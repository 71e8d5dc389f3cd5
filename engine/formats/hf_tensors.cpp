#include "engine/formats/hf_tensors.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "engine/formats/hf_gpt_oss.h"
#include "engine/formats/tensor_recipe.h"

namespace outrider::engine {
namespace {

enum class Values { kAsStored, kF32, kNorm, kDecay };

// Which dimension is rearranged, and how.
enum class Order { kAsStored, kQueryPairs, kKeyPairs, kQkvRows, kValueRows, kValueColumns, kHeadRows, kHeadEntries };

struct Rule {
  std::string_view hf_name;
  std::string_view gguf_name;
  Values values = Values::kAsStored;
  Order order = Order::kAsStored;
};

constexpr auto kGlobalRules = std::to_array<Rule>({
    {"embed_tokens.weight", "token_embd.weight"},
    {"norm.weight", "output_norm.weight", Values::kNorm},
    {"lm_head.weight", "output.weight"},
    {"embed_tokens_per_layer.weight", "per_layer_token_embd.weight"},
    {"per_layer_model_projection.weight", "per_layer_model_proj.weight"},
    {"per_layer_projection_norm.weight", "per_layer_proj_norm.weight", Values::kNorm},
});

constexpr auto kLayerRules = std::to_array<Rule>({
    {"input_layernorm.weight", "attn_norm.weight", Values::kNorm},
    {"post_attention_layernorm.weight", "ffn_norm.weight", Values::kNorm},
    {"self_attn.q_proj.weight", "attn_q.weight", Values::kAsStored, Order::kQueryPairs},
    {"self_attn.k_proj.weight", "attn_k.weight", Values::kAsStored, Order::kKeyPairs},
    {"self_attn.v_proj.weight", "attn_v.weight"},
    {"self_attn.o_proj.weight", "attn_output.weight"},
    {"self_attn.q_proj.bias", "attn_q.bias", Values::kF32, Order::kQueryPairs},
    {"self_attn.k_proj.bias", "attn_k.bias", Values::kF32, Order::kKeyPairs},
    {"self_attn.v_proj.bias", "attn_v.bias", Values::kF32},
    {"self_attn.o_proj.bias", "attn_output.bias", Values::kF32},
    {"self_attn.q_norm.weight", "attn_q_norm.weight", Values::kNorm},
    {"self_attn.k_norm.weight", "attn_k_norm.weight", Values::kNorm},
    {"linear_attn.in_proj_qkv.weight", "attn_qkv.weight", Values::kAsStored, Order::kQkvRows},
    {"linear_attn.in_proj_z.weight", "attn_gate.weight", Values::kAsStored, Order::kValueRows},
    {"linear_attn.in_proj_a.weight", "ssm_alpha.weight", Values::kAsStored, Order::kHeadRows},
    {"linear_attn.in_proj_b.weight", "ssm_beta.weight", Values::kAsStored, Order::kHeadRows},
    {"linear_attn.conv1d.weight", "ssm_conv1d.weight", Values::kF32, Order::kQkvRows},
    {"linear_attn.A_log", "ssm_a", Values::kDecay, Order::kHeadEntries},
    {"linear_attn.dt_bias", "ssm_dt.bias", Values::kF32, Order::kHeadEntries},
    {"linear_attn.norm.weight", "ssm_norm.weight", Values::kF32},
    {"linear_attn.out_proj.weight", "ssm_out.weight", Values::kAsStored, Order::kValueColumns},
    {"mlp.gate_proj.weight", "ffn_gate.weight"},
    {"mlp.up_proj.weight", "ffn_up.weight"},
    {"mlp.down_proj.weight", "ffn_down.weight"},
    {"mlp.gate_proj.bias", "ffn_gate.bias", Values::kF32},
    {"mlp.up_proj.bias", "ffn_up.bias", Values::kF32},
    {"mlp.down_proj.bias", "ffn_down.bias", Values::kF32},
    {"mlp.gate.weight", "ffn_gate_inp.weight", Values::kF32},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    {"mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"},
    {"mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"},
    {"mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"},
    {"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", Values::kF32},
    // gpt-oss
    {"self_attn.sinks", "attn_sinks.weight", Values::kF32},
    {"mlp.router.weight", "ffn_gate_inp.weight", Values::kF32},
    {"mlp.router.bias", "ffn_gate_inp.bias", Values::kF32},
    // Gemma 4
    {"pre_feedforward_layernorm.weight", "ffn_norm.weight", Values::kNorm},
    {"post_feedforward_layernorm.weight", "post_ffw_norm.weight", Values::kNorm},
    {"layer_scalar", "layer_output_scale.weight", Values::kF32},
    {"per_layer_input_gate.weight", "inp_gate.weight"},
    {"per_layer_projection.weight", "proj.weight"},
    {"post_per_layer_input_norm.weight", "post_norm.weight", Values::kNorm},
    {"router.proj.weight", "ffn_gate_inp.weight", Values::kF32},
    {"router.scale", "ffn_gate_inp.scale", Values::kF32},
    {"router.per_expert_scale", "ffn_down_exps.scale", Values::kF32},
    {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"experts.down_proj", "ffn_down_exps.weight"},
    {"pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight", Values::kNorm},
    {"post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight", Values::kNorm},
    {"post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight", Values::kNorm},
});

// After "mtp.".
constexpr auto kMtpRules = std::to_array<Rule>({
    {"fc.weight", "nextn.eh_proj.weight"},
    {"pre_fc_norm_embedding.weight", "nextn.enorm.weight", Values::kNorm},
    {"pre_fc_norm_hidden.weight", "nextn.hnorm.weight", Values::kNorm},
    {"norm.weight", "nextn.shared_head_norm.weight", Values::kNorm},
});

// After "mlp.experts.<index>.".
constexpr auto kExpertRules = std::to_array<Rule>({
    {"gate_proj.weight", "ffn_gate_exps.weight"},
    {"up_proj.weight", "ffn_up_exps.weight"},
    {"down_proj.weight", "ffn_down_exps.weight"},
});

constexpr auto kOtherSenses =
    std::to_array<std::string_view>({"visual.", "vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."});

bool skip_prefix(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

// Takes "<prefix><index>." off the front of `name`.
std::optional<int> take_index(std::string_view& name, std::string_view prefix) {
  std::string_view rest = name;
  if (!skip_prefix(rest, prefix)) return std::nullopt;
  int index = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), index);
  rest.remove_prefix(end - rest.data());
  if (error != std::errc() || index < 0 || !skip_prefix(rest, ".")) return std::nullopt;
  name = rest;
  return index;
}

const Rule& find_rule(std::span<const Rule> rules, std::string_view name, const StoredTensor& tensor) {
  const auto rule = std::ranges::find(rules, name, &Rule::hf_name);
  if (rule == rules.end()) throw ModelError("tensor " + printable(tensor.name) + " is not supported");
  return *rule;
}

// GGUF's llama rotates neighbours, where transformers rotates entry i with entry i + head_dim / 2.
Selection interleave_halves(size_t axis, int64_t num_heads, int64_t head_dim) {
  return {axis, num_heads * head_dim, 1, num_heads * head_dim, [head_dim](int64_t place) {
            const int64_t in_head = place % head_dim;
            return place - in_head + in_head / 2 + (in_head % 2) * (head_dim / 2);
          }};
}

// In GGUF, value head j reads key head j mod num_key_heads; in transformers, neighbours share a key head.
Selection tile_value_heads(const HfConfig& config, size_t axis, int64_t head_size, int64_t num_leading_heads) {
  const int64_t num_key_heads = config.num_delta_key_heads;
  const int64_t group_size = config.num_delta_value_heads / num_key_heads;
  const int64_t num_heads = num_leading_heads + config.num_delta_value_heads;
  return {axis, num_heads, head_size, num_heads, [=](int64_t place) {
            const int64_t head = place - num_leading_heads;
            return head < 0 ? place : num_leading_heads + (head % num_key_heads) * group_size + head / num_key_heads;
          }};
}

class TensorConverter {
 public:
  TensorConverter(const HfConfig& config, const StoredTensors& stored, IndexedModel& model)
      : config_(config), stored_(stored), model_(model) {}

  void add(const StoredTensor& tensor) {
    std::string_view name = tensor.name;
    while (skip_prefix(name, "model.") || skip_prefix(name, "language_model.")) {
    }
    const auto has_prefix = [name](std::string_view prefix) { return name.starts_with(prefix); };
    if (std::ranges::any_of(kOtherSenses, has_prefix) || name.ends_with("rotary_emb.inv_freq")) return;
    if (skip_prefix(name, "mtp.")) return add_to_mtp_head(name, tensor);
    const std::optional<int> layer = take_index(name, "layers.");
    if (!layer) return apply(find_rule(kGlobalRules, name, tensor), "", tensor);
    if (*layer >= config_.num_layers) {
      throw ModelError("tensor " + printable(tensor.name) + " lies past the last layer that config.json gives");
    }
    add_to_block(*layer, name, tensor);
  }

  void stack_experts() {
    for (const auto& [name, by_index] : experts_) {
      if (std::ssize(by_index) != config_.num_experts || by_index.rbegin()->first != config_.num_experts - 1) {
        throw ModelError("tensor " + printable(by_index.begin()->second->name) + " is not one of a set of " +
                         std::to_string(config_.num_experts) + " experts, as config.json says");
      }
      TensorRecipe recipe;
      for (const auto& [index, tensor] : by_index) recipe.sources.push_back(*tensor);
      add_recipe(name, std::move(recipe), model_);
    }
  }

 private:
  static std::string block_prefix(int layer) { return "blk." + std::to_string(layer) + "."; }

  void add_to_block(int layer, std::string_view name, const StoredTensor& tensor) {
    const std::string block = block_prefix(layer);
    if (config_.architecture == "gpt-oss" && skip_prefix(name, "mlp.experts.")) {
      add_gpt_oss_experts(stored_, tensor, name, block, model_);
    } else if (const std::optional<int> expert = take_index(name, "mlp.experts.")) {
      experts_[block + std::string(find_rule(kExpertRules, name, tensor).gguf_name)].emplace(*expert, &tensor);
    } else if (name == "mlp.experts.gate_up_proj") {
      add_half(block + "ffn_gate_exps.weight", 0, tensor);
      add_half(block + "ffn_up_exps.weight", 1, tensor);
    } else {
      apply(find_rule(kLayerRules, name, tensor), block, tensor);
    }
  }

  // GGUF holds the head as one more block. Drafting uses no layer of it but the first.
  void add_to_mtp_head(std::string_view name, const StoredTensor& tensor) {
    if (!config_.has_mtp_head) return;
    const std::optional<int> layer = take_index(name, "layers.");
    if (!layer) return apply(find_rule(kMtpRules, name, tensor), block_prefix(config_.num_layers), tensor);
    if (*layer == 0) add_to_block(config_.num_layers, name, tensor);
  }

  void add_half(std::string name, int64_t half, const StoredTensor& gate_up) {
    const Selection rows{1, 2, config_.expert_width, 1, [half](int64_t) { return half; }};
    add_recipe(std::move(name), {{gate_up}, rows}, model_);
  }

  void apply(const Rule& rule, const std::string& block, StoredTensor tensor) {
    // A depthwise convolution has one input channel.
    if (tensor.dims.size() == 3 && tensor.dims[1] == 1) tensor.dims.erase(tensor.dims.begin() + 1);
    const bool is_newer = config_.is_hybrid() || config_.architecture == "gemma4" || config_.architecture == "gpt-oss";
    const bool renamed = is_newer && rule.hf_name == "post_attention_layernorm.weight";
    add_recipe(block + std::string(renamed ? "post_attention_norm.weight" : rule.gguf_name),
               {{std::move(tensor)}, selection(rule), value_function(rule.values)}, model_);
  }

  [[nodiscard]] std::optional<Selection> selection(const Rule& rule) const {
    if (rule.order == Order::kQueryPairs || rule.order == Order::kKeyPairs) {
      if (config_.architecture != "llama") return std::nullopt;
      const int num_heads = rule.order == Order::kQueryPairs ? config_.num_heads : config_.num_kv_heads;
      return interleave_halves(rule.hf_name.ends_with(".bias") ? 0 : 1, num_heads, config_.head_dim);
    }
    if (config_.num_delta_key_heads == config_.num_delta_value_heads) return std::nullopt;
    switch (rule.order) {
      case Order::kQkvRows:
        return tile_value_heads(config_, 1, config_.delta_head_dim, int64_t{2} * config_.num_delta_key_heads);
      case Order::kValueRows:
        return tile_value_heads(config_, 1, config_.delta_head_dim, 0);
      case Order::kValueColumns:
        return tile_value_heads(config_, 0, config_.delta_head_dim, 0);
      case Order::kHeadRows:
        return tile_value_heads(config_, 1, 1, 0);
      case Order::kHeadEntries:
        return tile_value_heads(config_, 0, 1, 0);
      default:
        return std::nullopt;
    }
  }

  [[nodiscard]] decltype(TensorRecipe::to_f32) value_function(Values values) const {
    if (values == Values::kAsStored) return nullptr;
    if (values == Values::kDecay) return [](float log_rate) { return -std::exp(log_rate); };
    // Qwen3.5's norms multiply by one plus their weight.
    if (values == Values::kNorm && config_.is_hybrid()) return [](float weight) { return weight + 1; };
    return [](float value) { return value; };
  }

  const HfConfig& config_;
  const StoredTensors& stored_;
  IndexedModel& model_;
  std::map<std::string, std::map<int, const StoredTensor*>> experts_;  // by GGUF name, then by expert
};

void add_rope_freqs(const std::vector<float>& divisors, IndexedModel& model) {
  const auto owner = std::make_shared<const std::vector<float>>(divisors);
  model.add_tensor(describe_tensor("rope_freqs.weight", DType::kF32, {std::ssize(divisors)}), [owner] {
    return TensorData{std::as_bytes(std::span(*owner)), owner};
  });
}

}  // namespace

void declare_mtp_head(const StoredTensors& stored, HfConfig& config) {
  const auto is_projection = [](const auto& entry) { return entry.first.ends_with("mtp.fc.weight"); };
  config.has_mtp_head = config.is_hybrid() && std::ranges::any_of(stored, is_projection);
  if (!config.has_mtp_head) return;
  config.metadata.set(config.architecture + ".block_count", int64_t{config.num_layers} + 1);
  config.metadata.set(config.architecture + ".nextn_predict_layers", int64_t{1});
}

void add_hf_tensors(const HfConfig& config, const StoredTensors& stored, IndexedModel& model) {
  TensorConverter converter(config, stored, model);
  for (const auto& [name, tensor] : stored) converter.add(tensor);
  converter.stack_experts();
  if (!config.rope_freqs.empty()) add_rope_freqs(config.rope_freqs, model);
  // A missing head would silently read as a tied one.
  if (config.needs_own_head && model.find_tensor("output.weight") == nullptr) {
    throw ModelError("tensor 'lm_head.weight' is missing, though tie_word_embeddings is false");
  }
}

}  // namespace outrider::engine
