#include "tests/engine/toy_model.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace outrider::testing {
namespace {

constexpr int kHiddenWidth = 24;
constexpr int kExperts = 4;

}  // namespace

engine::Metadata toy_tokenizer_metadata() {
  std::vector<std::string> tokens;
  for (char letter = 'a'; letter <= 'z'; ++letter) tokens.emplace_back(1, letter);
  tokens.insert(tokens.end(), {"Ã", "©", "<|control|>", "<|endoftext|>"});
  std::vector<int64_t> types(kToyVocabSize, 1);
  types[kToyControlToken] = types[kToyEndToken] = 3;
  engine::Metadata metadata;
  metadata.set("tokenizer.ggml.model", "gpt2");
  metadata.set("tokenizer.ggml.pre", "qwen2");
  metadata.set("tokenizer.ggml.tokens", tokens);
  metadata.set("tokenizer.ggml.token_type", types);
  metadata.set("tokenizer.ggml.merges", std::vector<std::string>{});
  return metadata;
}

ToyModel::ToyModel(const std::string& family)
    : architecture_(family == "mixtral" ? "llama" : family), metadata_(toy_tokenizer_metadata()) {
  const bool is_hybrid = family.starts_with("qwen35");
  const bool has_experts = family.ends_with("moe") || family == "mixtral" || family == "gemma4" || family == "gpt-oss";
  set("general.architecture", architecture_);
  set(".attention.layer_norm_rms_epsilon", 1e-6);
  std::map<std::string, int64_t> integers{{".block_count", 2},
                                          {".context_length", 512},
                                          {".embedding_length", kToyWidth},
                                          {".feed_forward_length", kHiddenWidth},
                                          {".attention.head_count", 4},
                                          {".attention.head_count_kv", 2},
                                          {".attention.key_length", 8}};
  if (is_hybrid) {
    integers.insert({{".full_attention_interval", 2},
                     {".ssm.group_count", 2},
                     {".ssm.time_step_rank", 4},
                     {".ssm.state_size", 8},
                     {".ssm.conv_kernel", 4}});
  }
  if (has_experts) integers.insert({{".expert_count", kExperts}, {".expert_used_count", 2}});
  if (family.ends_with("moe")) integers[".expert_feed_forward_length"] = kHiddenWidth;
  if (family == "qwen35moe") integers[".expert_shared_feed_forward_length"] = kHiddenWidth;
  for (const auto& [key, value] : integers) set(key, value);

  add("token_embd.weight", {kToyWidth, kToyVocabSize});
  add("output.weight", {kToyWidth, kToyVocabSize});
  add("output_norm.weight", {kToyWidth});
  for (const std::string at : {"blk.0.", "blk.1."}) {
    add(at + "attn_norm.weight", {kToyWidth});
    add(at + (is_hybrid ? "post_attention_norm.weight" : "ffn_norm.weight"), {kToyWidth});
    is_hybrid&& at == "blk.0." ? add_delta_net(at) : add_attention(at, is_hybrid);
    add_swiglu(at, has_experts ? "_exps" : "", has_experts ? kExperts : 1);
    if (has_experts) add(at + "ffn_gate_inp.weight", {kToyWidth, kExperts});
    if (family == "qwen35moe") {
      add(at + "ffn_gate_inp_shexp.weight", {kToyWidth});
      add_swiglu(at, "_shexp", 1);
    }
  }
  if (family == "gemma4") make_gemma4();
  if (family == "gpt-oss") make_gpt_oss();
}

void ToyModel::make_gemma4() {
  constexpr int kLayers = 4;
  constexpr int kSliceWidth = 8;
  for (const auto& [key, value] : std::map<std::string, int64_t>{{".block_count", kLayers},
                                                                 {".attention.shared_kv_layers", 2},
                                                                 {".attention.sliding_window", kToyWindow},
                                                                 {".attention.key_length_swa", 8},
                                                                 {".expert_feed_forward_length", kHiddenWidth},
                                                                 {".embedding_length_per_layer_input", kSliceWidth}}) {
    set(key, value);
  }
  set(".attention.sliding_window_pattern", std::vector<int64_t>{1, 0, 1, 0});
  set(".final_logit_softcapping", 3.0);
  add("per_layer_token_embd.weight", {int64_t{kLayers} * kSliceWidth, kToyVocabSize});
  add("per_layer_model_proj.weight", {kToyWidth, int64_t{kLayers} * kSliceWidth});
  add("per_layer_proj_norm.weight", {kSliceWidth});
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string at = "blk." + std::to_string(layer) + ".";
    for (const char* norm : {"attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "pre_ffw_norm_2",
                             "post_ffw_norm_1", "post_ffw_norm_2", "post_norm"}) {
      add(at + norm + ".weight", {kToyWidth});
    }
    add(at + "attn_q.weight", {kToyWidth, 32});
    add(at + "attn_q_norm.weight", {8});
    add(at + "attn_output.weight", {32, kToyWidth});
    if (layer < 2) add(at + "attn_k_norm.weight", {8});
    erase_tensor(at + "attn_v.weight");
    add_swiglu(at, "", 1);
    add_swiglu(at, "_exps", kExperts);
    add(at + "ffn_gate_inp.weight", {kToyWidth, kExperts});
    add(at + "ffn_gate_inp.scale", {kToyWidth});
    add(at + "ffn_down_exps.scale", {kExperts});
    add(at + "inp_gate.weight", {kToyWidth, kSliceWidth});
    add(at + "proj.weight", {kSliceWidth, kToyWidth});
  }
}

void ToyModel::make_gpt_oss() {
  set(".attention.sliding_window", int64_t{kToyWindow});
  set(".expert_feed_forward_length", int64_t{kHiddenWidth});
  for (const std::string at : {"blk.0.", "blk.1."}) {
    add(at + "post_attention_norm.weight", {kToyWidth}, erase_tensor(at + "ffn_norm.weight"));
    add(at + "attn_sinks.weight", {4});
    add(at + "ffn_gate_inp.bias", {kExperts});
    add(at + "ffn_gate_exps.bias", {kHiddenWidth, kExperts});
    add(at + "ffn_up_exps.bias", {kHiddenWidth, kExperts});
    add(at + "ffn_down_exps.bias", {kToyWidth, kExperts});
  }
}

void ToyModel::add_attention(const std::string& at, bool is_gated) {
  add(at + "attn_q.weight", {kToyWidth, is_gated ? 64 : 32});
  add(at + "attn_k.weight", {kToyWidth, 16});
  add(at + "attn_v.weight", {kToyWidth, 16});
  add(at + "attn_output.weight", {32, kToyWidth});
  if (!architecture_.starts_with("qwen3")) return;
  add(at + "attn_q_norm.weight", {8});
  add(at + "attn_k_norm.weight", {8});
}

void ToyModel::add_delta_net(const std::string& at) {
  add(at + "attn_qkv.weight", {kToyWidth, 64});
  add(at + "attn_gate.weight", {kToyWidth, 32});
  add(at + "ssm_alpha.weight", {kToyWidth, 4});
  add(at + "ssm_beta.weight", {kToyWidth, 4});
  add(at + "ssm_conv1d.weight", {4, 64});
  add(at + "ssm_a", {4}, {-0.1F, -0.2F, -0.3F, -0.4F});
  add(at + "ssm_dt.bias", {4});
  add(at + "ssm_norm.weight", {8});
  add(at + "ssm_out.weight", {32, kToyWidth});
}

void ToyModel::add_swiglu(const std::string& at, const std::string& suffix, int num_experts) {
  add(at + "ffn_gate" + suffix + ".weight", {kToyWidth, kHiddenWidth, num_experts});
  add(at + "ffn_up" + suffix + ".weight", {kToyWidth, kHiddenWidth, num_experts});
  add(at + "ffn_down" + suffix + ".weight", {kHiddenWidth, kToyWidth, num_experts});
}

void ToyModel::set(const std::string& key, engine::Metadata::Value value) {
  const std::string name = key.starts_with('.') ? architecture_ + key : key;
  metadata_.set(name, value);
  keys_[name] = std::move(value);
}

void ToyModel::erase_key(const std::string& key) {
  keys_.erase(key.starts_with('.') ? architecture_ + key : key);
  metadata_ = toy_tokenizer_metadata();
  for (const auto& [name, value] : keys_) metadata_.set(name, value);
}

void ToyModel::add(const std::string& name, std::vector<int64_t> dims, std::vector<float> values) {
  erase_tensor(name);
  if (dims.size() > 1 && dims.back() == 1) dims.pop_back();
  if (values.empty()) {
    values.resize(std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies()));
    std::seed_seq seed(name.begin(), name.end());
    std::mt19937 random(seed);
    std::normal_distribution<float> normal(name.ends_with("norm.weight") ? 1 : 0, 0.3F);
    std::ranges::generate(values, [&] { return normal(random); });
  }
  tensors_.push_back({name, DType::kF32, std::move(dims), values.size() * sizeof(float)});
  values_[name] = std::move(values);
}

std::vector<float> ToyModel::erase_tensor(const std::string& name) {
  std::erase_if(tensors_, [&](const engine::TensorInfo& tensor) { return tensor.name == name; });
  return std::move(values_[name]);
}

const engine::TensorInfo* ToyModel::find_tensor(std::string_view name) const {
  const auto found = std::ranges::find(tensors_, name, &engine::TensorInfo::name);
  return found == tensors_.end() ? nullptr : &*found;
}

engine::TensorData ToyModel::read(const engine::TensorInfo& tensor) const {
  return {std::as_bytes(std::span(values_.at(tensor.name)))};
}

}  // namespace outrider::testing
