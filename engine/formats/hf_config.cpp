#include "engine/formats/hf_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "engine/formats/hf_encoder.h"
#include "engine/formats/hf_windowed.h"
#include "engine/formats/json_object.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  int default_head_dim;  // zero for hidden_size / num_attention_heads
  double default_epsilon = 1e-6;
  double default_rope_base = 10000;
};

constexpr std::array<Family, 12> kFamilies{{
    {"llama", "llama", 0},
    {"mistral", "llama", 0},
    {"qwen2", "qwen2", 0},
    {"qwen3", "qwen3", 128},
    {"qwen3_moe", "qwen3moe", 0},
    {"qwen3_5", "qwen35", 256},
    {"qwen3_5_text", "qwen35", 256},
    {"qwen3_5_moe", "qwen35moe", 256},
    {"qwen3_5_moe_text", "qwen35moe", 256},
    {"gemma4", "gemma4", 256},
    {"gemma4_text", "gemma4", 256},
    {"gpt_oss", "gpt-oss", 64, 1e-5, 150'000},
}};

const Family& find_family(const HfFields& root) {
  const std::string model_type = root.text("model_type");
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (family != kFamilies.end()) return *family;
  std::string message = "model_type " + printable(model_type) + " is not supported, only";
  for (const Family& known : kFamilies)
    message.append(&known == kFamilies.data() ? " " : ", ").append(known.model_type);
  for (const std::string_view known : kEncoderModelTypes) message.append(", ").append(known);
  throw ModelError(message);
}

void refuse_quantization(const HfFields& fields, const Family& family) {
  const char* name = fields.has("quantization_config") ? "quantization_config" : "quantization";
  if (!fields.has(name)) return;
  const std::string method = fields.object(name).text("quant_method", name);
  if (method == "mxfp4" && family.architecture == "gpt-oss") return;
  throw ModelError("quantised checkpoints (" + printable(method) +
                   ") are not supported; use the unquantised one or a GGUF file");
}

// Llama 3 slows the rotations whose wavelength is long beside the original context, and blends those in between.
std::vector<float> llama3_divisors(const HfFields& rope, double base, int rope_dim, int original_context) {
  const double factor = rope.number("factor");
  const double low = rope.number("low_freq_factor", 1);
  const double high = rope.number("high_freq_factor", 4);
  std::vector<float> divisors;
  for (int pair = 0; pair < rope_dim / 2; ++pair) {
    const double turns = original_context / (2 * std::numbers::pi * std::pow(base, 2.0 * pair / rope_dim));
    double kept = turns < low ? 0 : 1;
    if (turns >= low && turns < high) kept = (turns - low) / (high - low);
    divisors.push_back(static_cast<float>(1 / ((1 - kept) / factor + kept)));
  }
  return divisors;
}

class ConfigConverter {
 public:
  // A multimodal model wraps the language model's fields in text_config.
  explicit ConfigConverter(const HfFields& root)
      : root_(root), family_(find_family(root)), text_(root.has("text_config") ? root.object("text_config") : root) {}

  HfConfig convert() && {
    refuse_quantization(root_, family_);
    refuse_quantization(text_, family_);
    config_.architecture = family_.architecture;
    config_.metadata.set("general.architecture", config_.architecture);
    convert_trunk();
    if (family_.architecture == "gemma4") {
      convert_gemma4_config(text_, config_);
    } else if (family_.architecture == "gpt-oss") {
      convert_gpt_oss_config(text_, config_);
      convert_rope();
    } else {
      convert_llama_or_qwen();
    }
    return std::move(config_);
  }

 private:
  void convert_llama_or_qwen() {
    const std::string activation = text_.text("hidden_act", "silu");
    if (activation != "silu" && activation != "swish") {
      throw ModelError("hidden_act " + printable(activation) + " is not supported, only silu");
    }
    if (family_.architecture.starts_with("qwen35")) convert_delta_net();
    if (family_.architecture.ends_with("moe")) {
      convert_experts();
    } else {
      copy_count("feed_forward_length", "intermediate_size");
    }
    convert_rope();
    convert_sliding_window();
  }

  int copy_count(const std::string& key, const std::string& field, std::optional<int> fallback = {}) {
    const int value = text_.count(field, fallback);
    config_.set(key, int64_t{value});
    return value;
  }

  void convert_trunk() {
    config_.vocab_size = text_.count("vocab_size");
    config_.num_layers = copy_count("block_count", "num_hidden_layers");
    context_tokens_ = copy_count("context_length", "max_position_embeddings");
    const int width = copy_count("embedding_length", "hidden_size");
    config_.num_heads = copy_count("attention.head_count", "num_attention_heads");
    config_.num_kv_heads = copy_count("attention.head_count_kv", "num_key_value_heads", config_.num_heads);
    const int default_head_dim = family_.default_head_dim > 0 ? family_.default_head_dim : width / config_.num_heads;
    config_.head_dim = copy_count("attention.key_length", "head_dim", default_head_dim);
    if (config_.head_dim == 0 || config_.head_dim % 2 != 0) {
      throw ModelError("head_dim must be even and positive, but is " + std::to_string(config_.head_dim));
    }
    config_.set("attention.value_length", int64_t{config_.head_dim});
    config_.set("attention.layer_norm_rms_epsilon", text_.number("rms_norm_eps", family_.default_epsilon));

    // transformers 4 left the field out when it was true.
    constexpr const char* kTied = "tie_word_embeddings";
    config_.needs_own_head = !root_.flag(kTied, text_.flag(kTied, true)) && !text_.flag(kTied, false);
  }

  void convert_delta_net() {
    copy_count("ssm.conv_kernel", "linear_conv_kernel_dim", 4);
    config_.delta_head_dim = copy_count("ssm.state_size", "linear_key_head_dim", 128);
    config_.num_delta_key_heads = copy_count("ssm.group_count", "linear_num_key_heads", 16);
    config_.num_delta_value_heads = copy_count("ssm.time_step_rank", "linear_num_value_heads", 32);
    config_.set("ssm.inner_size", int64_t{config_.num_delta_value_heads} * config_.delta_head_dim);
    if (text_.count("linear_value_head_dim", 128) != config_.delta_head_dim) {
      throw ModelError("a linear_value_head_dim other than linear_key_head_dim is not supported");
    }
    if (config_.num_delta_value_heads % config_.num_delta_key_heads != 0) {
      throw ModelError("linear_num_value_heads must be a multiple of linear_num_key_heads");
    }
    copy_count("full_attention_interval", "full_attention_interval", 4);
    if (!text_.has("layer_types")) return;

    std::vector<int64_t> is_recurrent;
    for (const std::string& type : text_.texts("layer_types")) is_recurrent.push_back(type == "linear_attention");
    if (std::ssize(is_recurrent) != config_.num_layers) throw ModelError("layer_types must list every layer once");
    config_.set("attention.recurrent_layers", std::move(is_recurrent));
  }

  void convert_experts() {
    config_.set_experts(text_.count(text_.has("num_local_experts") ? "num_local_experts" : "num_experts"),
                        text_.count("num_experts_per_tok", 8), text_.count("moe_intermediate_size"));
    if (config_.is_hybrid()) {
      copy_count("expert_shared_feed_forward_length", "shared_expert_intermediate_size");
      return;
    }
    copy_count("feed_forward_length", "intermediate_size", config_.expert_width);
    if (!text_.flag("norm_topk_prob", false)) throw ModelError("experts without norm_topk_prob are not supported");
    if (text_.count("decoder_sparse_step", 1) != 1 || text_.has_items("mlp_only_layers")) {
      throw ModelError("dense layers among expert ones (mlp_only_layers, decoder_sparse_step) are not supported");
    }
  }

  // transformers 5 has all of it in rope_parameters; 4 has rope_scaling, and the rest at the top.
  void convert_rope() {
    const HfFields rope = text_.object(text_.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
    const auto anywhere = [&](const std::string& name, double fallback) {
      return rope.number(name, text_.object("rope_parameters").number(name, text_.number(name, fallback)));
    };
    const double base = anywhere("rope_theta", family_.default_rope_base);
    const double share = anywhere("partial_rotary_factor", config_.is_hybrid() ? 0.25 : 1);
    if (share > 1 || (share < 1 && !config_.is_hybrid())) {
      throw ModelError("this partial_rotary_factor is not supported for " + config_.architecture);
    }
    const int rope_dim = static_cast<int>(config_.head_dim * share);
    config_.set("rope.freq_base", base);
    config_.set("rope.dimension_count", int64_t{rope_dim});

    const std::string type = rope.text("rope_type", rope.text("type", "default"));
    const int original_context = rope.count("original_max_position_embeddings", context_tokens_);
    if (type == "llama3") {
      config_.rope_freqs = llama3_divisors(rope, base, rope_dim, original_context);
    } else if (type == "linear") {
      config_.set("rope.scaling.type", type);
      config_.set("rope.scaling.factor", rope.number("factor"));
    } else if (type == "yarn") {
      convert_yarn(rope, original_context);
    } else if (type != "default") {
      throw ModelError("rope_type " + printable(type) + " is not supported, only default, linear, llama3 and yarn");
    }
  }

  void convert_yarn(const HfFields& rope, int original_context) {
    const double factor = rope.number("factor", static_cast<double>(context_tokens_) / original_context);
    const auto magnitude = [&](double strength) { return 1 + 0.1 * strength * std::log(std::max(factor, 1.0)); };
    const double usual_magnitude = rope.has("mscale") && rope.has("mscale_all_dim")
                                       ? magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
                                       : magnitude(1);
    config_.set("rope.scaling.type", std::string("yarn"));
    config_.set("rope.scaling.factor", factor);
    config_.set("rope.scaling.original_context_length", int64_t{original_context});
    config_.set("rope.scaling.yarn_attn_factor", rope.number("attention_factor", usual_magnitude));
    config_.set("rope.scaling.yarn_beta_fast", rope.number("beta_fast", 32));
    config_.set("rope.scaling.yarn_beta_slow", rope.number("beta_slow", 1));
    config_.set("rope.scaling.yarn_truncate", rope.flag("truncate", true));
  }

  // A window that covers the whole context changes nothing.
  void convert_sliding_window() {
    bool slides = family_.model_type == "mistral" || text_.flag("use_sliding_window", false);
    if (slides && (config_.architecture == "qwen2" || config_.architecture == "qwen3")) {
      const std::vector<std::string> types = text_.texts("layer_types");
      slides = types.empty() ? text_.count_from_zero("max_window_layers", 28) < config_.num_layers
                             : std::ranges::count(types, "sliding_attention") > 0;
    }
    if (!slides || text_.is_null("sliding_window")) return;
    const int window = text_.count("sliding_window", 4096);
    if (family_.model_type == "mistral") return config_.set("attention.sliding_window", int64_t{window});
    if (window < context_tokens_) {
      throw ModelError("sliding_window is not supported for " + config_.architecture +
                       "; lower max_position_embeddings to " + std::to_string(window) +
                       " to serve this model within its window");
    }
  }

  HfFields root_;
  const Family& family_;
  HfFields text_;
  HfConfig config_;
  int context_tokens_ = 0;
};

}  // namespace

void HfConfig::set_experts(int count, int num_used, int width) {
  num_experts = count;
  expert_width = width;
  set("expert_count", int64_t{count});
  set("expert_used_count", int64_t{num_used});
  set("expert_feed_forward_length", int64_t{width});
}

HfConfig read_hf_config(const std::filesystem::path& path) {
  const nlohmann::json root = read_json_object(path);
  return ConfigConverter(HfFields(root)).convert();
}

}  // namespace outrider::engine
