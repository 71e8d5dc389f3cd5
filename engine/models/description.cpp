#include "engine/models/description.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "engine/adapters/adapter_set.h"
#include "engine/concat.h"
#include "engine/encoder/bert.h"
#include "engine/encoder/rank_head.h"
#include "engine/formats/printable.h"
#include "engine/models/blocks.h"
#include "engine/models/families.h"

namespace outrider::engine {
namespace {

struct Family {
  std::string_view architecture;
  LayerDescription (*describe_layer)(HeaderReader&, int);           // null for the encoders
  void (*describe_trunk)(HeaderReader&, int num_layers) = nullptr;  // what is unusual outside the layers
};

constexpr std::array<Family, 9> kFamilies{{{"llama", describe_llama_layer},
                                           {"qwen2", describe_qwen2_layer},
                                           {"qwen3", describe_qwen3_layer},
                                           {"qwen3moe", describe_qwen3moe_layer},
                                           {"qwen35", describe_qwen35_layer},
                                           {"qwen35moe", describe_qwen35moe_layer},
                                           {"gemma4", describe_gemma4_layer, describe_gemma4_trunk},
                                           {"gpt-oss", describe_gpt_oss_layer},
                                           {"bert", nullptr}}};

const Family& find_family(const Metadata& metadata) {
  const std::string type = metadata.text("general.type").value_or("model");
  if (type != "model") throw ModelError("key general.type is " + printable(type) + ", so this is not a model");
  const std::optional<std::string> architecture = metadata.text("general.architecture");
  if (!architecture) throw ModelError("key general.architecture is missing");
  std::string supported;
  for (const Family& family : kFamilies) {
    if (family.architecture == *architecture) return family;
    supported += concat(supported.empty() ? "" : ", ", family.architecture);
  }
  throw ModelError("architecture " + printable(*architecture) + " is not supported; these are: " + supported);
}

// Features of other families, with the value that turns each off. Files also write 0 for "unset".
struct NeutralKey {
  const char* key;
  double neutral;
};

constexpr std::array<NeutralKey, 13> kNeutralKeys{{{"attention.clamp_kqv", 0},
                                                   {"attention.max_alibi_bias", 0},
                                                   {"attention.scale", 0},
                                                   {"attention.temperature_scale", 0},
                                                   {"attn_logit_softcapping", 0},
                                                   {"embedding_scale", 1},
                                                   {"residual_scale", 1},
                                                   {"logit_scale", 1},
                                                   {"expert_gating_func", 1},
                                                   {"expert_group_count", 1},
                                                   {"expert_weights_scale", 1},
                                                   {"rope.scaling.yarn_ext_factor", 1},
                                                   {"rope.scaling.yarn_log_multiplier", 0}}};

void require_neutral(const HeaderReader& header, const NeutralKey& feature) {
  const double value = header.metadata().number(header.full_key(feature.key)).value_or(0);
  if (value == 0 || value == feature.neutral) return;
  header.refuse_key(feature.key, concat("is ", value, ", which is not supported"));
}

void refuse_unimplemented_keys(const HeaderReader& header) {
  const Metadata& metadata = header.metadata();
  for (const NeutralKey& feature : kNeutralKeys) require_neutral(header, feature);
  for (const char* name : {"version", "block_size", "transform", "weight_names", "sign_values"}) {
    const std::string key = concat("prism.hadamard.", name);
    if (metadata.find(key) != nullptr)
      throw ModelError("key " + key + " marks rotated weights, which are not supported");
  }
}

void read_vocabulary(const Metadata& metadata, ModelDescription& model) {
  const std::vector<std::string>* tokens = metadata.texts("tokenizer.ggml.tokens");
  if (tokens == nullptr || tokens->empty()) throw ModelError("key tokenizer.ggml.tokens is missing or empty");
  model.vocab_size = static_cast<int>(tokens->size());
  const std::vector<int64_t>* suppressed = metadata.integers("tokenizer.ggml.suppress_tokens");
  if (suppressed == nullptr) return;
  for (const int64_t token : *suppressed) {
    if (token < 0 || token >= model.vocab_size) {
      throw ModelError(concat("key tokenizer.ggml.suppress_tokens holds ", token, ", which is not a token"));
    }
    model.suppressed_tokens.push_back(static_cast<TokenId>(token));
  }
}

// A tensor that nothing reads is a bias, a scale or a whole layer whose loss would change the result, unless it is
// known to take no part in the logits.
void refuse_unused_tensors(const ModelFile& file, const HeaderReader& header, int num_layers, int num_blocks) {
  std::vector<std::string> idle_prefixes{"v.", "a.", "mm.",
                                         "mtp."};  // vision, audio and drafting parts of Ollama's files
  for (int block = num_layers; block < num_blocks; ++block) idle_prefixes.push_back(layer_tensor(block, ""));
  for (const TensorInfo& tensor : file.tensors()) {
    const std::string& name = tensor.name;
    if (header.is_taken(name) || name.ends_with(".input_scale")) continue;
    if (std::ranges::any_of(idle_prefixes, [&](const std::string& prefix) { return name.starts_with(prefix); })) {
      continue;
    }
    throw ModelError(concat("tensor ", printable(name), " is not supported in a ", header.model().architecture,
                            " model of ", num_layers, " layers, and leaving it out could change the results"));
  }
}

ModelDescription describe_network(const ModelFile& file, const config::ModelSettings& settings) {
  const Family& family = find_family(file.metadata());
  ModelDescription model{.architecture = std::string(family.architecture)};
  HeaderReader header(file, model, settings);
  refuse_unimplemented_keys(header);
  read_vocabulary(file.metadata(), model);
  model.width = header.integer("embedding_length", kWidthRange);
  model.trained_context_tokens = header.integer("context_length", {2, kMaxTrainedContextTokens});
  if (family.describe_layer == nullptr) {
    describe_bert(file, header);
    describe_pooling(file, header);
    refuse_unused_tensors(file, header, static_cast<int>(model.layers.size()), 0);
    return model;
  }
  for (const char* key : {"attention.causal", "expert_weights_norm"}) {
    if (!file.metadata().boolean(header.full_key(key)).value_or(true)) {
      header.refuse_key(key, "is false, which is not supported");
    }
  }
  model.trained_context_tokens = stretched_context_tokens(header);
  model.epsilon = static_cast<float>(header.positive_number("attention.layer_norm_rms_epsilon"));
  const int num_blocks = header.integer("block_count", {1, kMaxLayers});
  const int num_layers = num_blocks - header.integer("nextn_predict_layers", {0, num_blocks - 1}, 0);

  model.embedding = header.stacked_matrix({{"token_embd", model.vocab_size}}, model.width);
  if (family.describe_trunk != nullptr) family.describe_trunk(header, num_layers);
  if (model.logit_cap == 0) require_neutral(header, {"final_logit_softcapping", 0});
  for (int layer = 0; layer < num_layers; ++layer) model.layers.push_back(family.describe_layer(header, layer));
  model.output_norm = header.vector("output_norm.weight", {model.width});
  const std::vector<NamedRows> head{{"output", model.vocab_size}};
  const bool is_tied = !header.has_tensor("output.weight");
  model.head = {is_tied ? model.embedding : header.stacked_matrix(head, model.width), header.bias(head)};
  describe_pooling(file, header);

  refuse_unused_tensors(file, header, num_layers, num_blocks);
  return model;
}

}  // namespace

ModelDescription describe_model(const ModelFile& file, const config::ModelSettings& settings) {
  ModelDescription model = describe_network(file, settings);
  if (!settings.adapters.empty()) model.adapters = std::make_shared<AdapterSet>(settings.adapters, file, model);
  return model;
}

}  // namespace outrider::engine
