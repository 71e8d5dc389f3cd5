#include "engine/formats/hf_encoder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/formats/hf_json.h"
#include "engine/formats/hf_tokenizer.h"
#include "engine/formats/printable.h"
#include "engine/formats/tensor_recipe.h"

namespace outrider::engine {
namespace {

using namespace hf_json;

using ModuleNames = std::map<std::string_view, std::string_view>;

struct EncoderConfig {
  Metadata metadata;
  int vocab_size = 0;
  int num_positions = 0;         // in the stored table
  int num_unused_positions = 0;  // RoBERTa counts from just past its padding token's id
};

int read_count(const Json& config, const char* name, int lowest = 1) {
  const Json& value = member(config, name);
  if (value.is_null()) throw ModelError(std::string(name) + " is missing");
  if (!value.is_number_integer() || value < lowest || value > (1 << 24)) {
    throw ModelError(std::string(name) + " must be a whole number from " + std::to_string(lowest) +
                     " to 2^24, but is " + printable(value.dump()));
  }
  return value.get<int>();
}

void refuse_variants(const Json& config) {
  for (const char* name : {"quantization_config", "auto_map"}) {
    if (!member(config, name).is_null()) throw ModelError(std::string("an encoder with ") + name + " is not supported");
  }
  if (member_or(config, "is_decoder", false)) throw ModelError("is_decoder is not supported");
  const auto positions = member_or<std::string>(config, "position_embedding_type", "absolute");
  if (positions != "absolute") {
    throw ModelError("position_embedding_type " + printable(positions) + " is not supported, only absolute");
  }
}

EncoderConfig read_encoder_config(const Json& config) {
  refuse_variants(config);
  EncoderConfig result{.vocab_size = read_count(config, "vocab_size"),
                       .num_positions = read_count(config, "max_position_embeddings")};
  if (text_member(config, "model_type") != "bert") {
    result.num_unused_positions = 1 + (config.contains("pad_token_id") ? read_count(config, "pad_token_id", 0) : 1);
  }
  if (result.num_positions <= result.num_unused_positions) {
    throw ModelError("max_position_embeddings leaves no position after pad_token_id");
  }
  Metadata& metadata = result.metadata;
  metadata.set("general.architecture", std::string("bert"));
  for (const auto& [key, name] : {std::pair{"bert.block_count", "num_hidden_layers"},
                                  {"bert.embedding_length", "hidden_size"},
                                  {"bert.feed_forward_length", "intermediate_size"},
                                  {"bert.attention.head_count", "num_attention_heads"}}) {
    metadata.set(key, int64_t{read_count(config, name)});
  }
  metadata.set("bert.context_length", int64_t{result.num_positions - result.num_unused_positions});
  metadata.set("bert.attention.causal", false);
  metadata.set("bert.attention.layer_norm_epsilon", member_or(config, "layer_norm_eps", 1e-12));
  metadata.set("bert.hidden_activation", member_or<std::string>(config, "hidden_act", "gelu"));
  return result;
}

std::optional<EncoderConfig> find_encoder_config(const std::filesystem::path& folder) {
  std::optional<EncoderConfig> config;
  read_if_present(folder / "config.json", [&](const std::string& text) {
    const Json root = parse_json_object(text);
    const Json& type = member(root, "model_type");
    if (type.is_string() && std::ranges::count(kEncoderModelTypes, type.get<std::string>()) > 0) {
      config = read_encoder_config(root);
    }
  });
  return config;
}

// Empty for a module that is unknown. BERT's classifier follows its pooler, and RoBERTa's has a layer of its own.
std::string encoder_module_name(std::string_view module) {
  static const ModuleNames kGlobals{{"embeddings.word_embeddings", "token_embd"},
                                    {"embeddings.position_embeddings", "position_embd"},
                                    {"embeddings.token_type_embeddings", "token_types"},
                                    {"embeddings.LayerNorm", "token_embd_norm"},
                                    {"pooler.dense", "cls"},
                                    {"classifier", "cls.output"},
                                    {"classifier.dense", "cls"},
                                    {"classifier.out_proj", "cls.output"}};
  static const ModuleNames kInLayers{{"attention.self.query", "attn_q"},
                                     {"attention.self.key", "attn_k"},
                                     {"attention.self.value", "attn_v"},
                                     {"attention.output.dense", "attn_output"},
                                     {"attention.output.LayerNorm", "attn_output_norm"},
                                     {"intermediate.dense", "ffn_up"},
                                     {"output.dense", "ffn_down"},
                                     {"output.LayerNorm", "layer_output_norm"}};
  constexpr std::string_view kLayers = "encoder.layer.";
  std::string block;
  if (module.starts_with(kLayers)) {
    module.remove_prefix(kLayers.size());
    const std::string_view index = module.substr(0, module.find('.') + 1);
    block.append("blk.").append(index);
    module.remove_prefix(index.size());
  }
  const ModuleNames& names = block.empty() ? kGlobals : kInLayers;
  const auto found = names.find(module);
  return found == names.end() ? "" : block.append(found->second);
}

// Heads for masked words, and buffers of indices, take no part in the hidden states.
bool is_idle_in_encoder(std::string_view name, bool uses_pooler) {
  return name.starts_with("cls.") || name.starts_with("lm_head.") || name.ends_with("_ids") ||
         (name.starts_with("pooler.") && !uses_pooler);
}

void add_encoder_tensors(const EncoderConfig& config, const StoredTensors& stored, IndexedModel& model) {
  static const ModuleNames kSuffixes{{"weight", ".weight"}, {"gamma", ".weight"}, {"bias", ".bias"}, {"beta", ".bias"}};
  for (const auto& [stored_name, tensor] : stored) {
    std::string_view name = stored_name;
    if (name.starts_with("bert.") || name.starts_with("roberta.")) name.remove_prefix(name.find('.') + 1);
    if (is_idle_in_encoder(name, stored.contains("classifier.weight"))) continue;
    const size_t dot = name.rfind('.');
    const std::string module = encoder_module_name(name.substr(0, dot));
    const auto suffix = kSuffixes.find(name.substr(dot + 1));
    if (module.empty() || suffix == kSuffixes.end()) {
      throw ModelError("tensor " + printable(stored_name) + " is not supported");
    }
    TensorRecipe recipe{.sources = {tensor}};
    if (const int first = config.num_unused_positions; module == "position_embd" && first > 0) {
      recipe.selection = {1, config.num_positions, 1, config.num_positions - first,
                          [first](int64_t place) { return place + first; }};
    }
    add_recipe(module + std::string(suffix->second), std::move(recipe), model);
  }
}

// GGUF's number for it. Older files have a switch for each mode, and newer ones a name.
int64_t read_pooling_type(const Json& pooling) {
  static const std::map<std::string, int64_t> kTypes{
      {"mean", 1}, {"mean_tokens", 1}, {"cls", 2}, {"cls_token", 2}, {"lasttoken", 3}};
  constexpr std::string_view kSwitch = "pooling_mode_";
  std::string modes;
  const auto add = [&](const std::string& mode) { modes += (modes.empty() ? "" : "+") + mode; };
  for (const Json& mode : member(pooling, "pooling_mode")) add(mode.get<std::string>());  // one name, or a list
  for (const auto& entry : pooling.items()) {
    if (entry.key().starts_with(kSwitch) && entry.value() == true) add(entry.key().substr(kSwitch.size()));
  }
  const auto type = kTypes.find(modes);
  if (type == kTypes.end()) {
    throw ModelError("the pooling mode " + printable(modes) + " is not supported, only mean, cls and lasttoken");
  }
  return type->second;
}

// The folder of the pooling module, if there is one. Requests choose their normalisation for themselves.
std::optional<std::string> find_pooling_folder(const Json& modules) {
  std::optional<std::string> folder;
  for (const Json& module : modules) {
    const std::string type = text_member(module, "type");
    if (type.ends_with(".Pooling")) {
      folder = text_member(module, "path");
      if (folder->find('/') != std::string::npos || folder == "..") {
        throw ModelError("the module's path " + printable(*folder) + " is not a folder beside this file");
      }
    } else if (!type.ends_with(".Transformer") && !type.ends_with(".Normalize")) {
      throw ModelError("the module " + printable(type) + " is not supported");
    }
  }
  return folder;
}

}  // namespace

bool add_hf_pooling(const std::filesystem::path& folder, Metadata& metadata) {
  std::optional<std::string> pooling_folder;
  read_if_present(folder / "modules.json", [&](const std::string& list) {
    pooling_folder = find_pooling_folder(parse_json_object(R"({"list":)" + list + "}").at("list"));
  });
  if (!pooling_folder) return false;
  const std::string key = metadata.text("general.architecture").value_or("") + ".pooling_type";
  const bool has_config = in_member(*pooling_folder, [&] {
    return read_if_present(folder / *pooling_folder / "config.json", [&](const std::string& text) {
      metadata.set(key, read_pooling_type(parse_json_object(text)));
    });
  });
  if (!has_config) throw ModelError("modules.json names " + printable(*pooling_folder) + ", which has no config.json");
  return true;
}

bool is_hf_encoder(const std::filesystem::path& folder) { return find_encoder_config(folder).has_value(); }

std::unique_ptr<ModelFile> open_hf_encoder(const std::filesystem::path& folder) {
  EncoderConfig config = find_encoder_config(folder).value();
  const StoredTensors stored = read_safetensors_folder(folder);
  add_hf_tokenizer(folder, config.vocab_size, config.metadata);
  add_hf_pooling(folder, config.metadata);
  auto model = std::make_unique<IndexedModel>(folder, std::move(config.metadata));
  add_encoder_tensors(config, stored, *model);
  return model;
}

}  // namespace outrider::engine
