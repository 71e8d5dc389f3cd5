#include "engine/adapters/peft_config.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "engine/concat.h"
#include "engine/formats/json_object.h"
#include "engine/formats/metadata.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

bool is_turned_on(const nlohmann::json* value) { return value != nullptr && *value != false && !value->empty(); }

void refuse_other_methods(const nlohmann::json& config) {
  if (const nlohmann::json* type = find_member(config, "peft_type"); type == nullptr || *type != "LORA") {
    throw ModelError("peft_type is not LORA, and no other is supported");
  }
  for (const char* key : {"use_dora", "use_qalora", "use_bdlora", "fan_in_fan_out", "lora_bias", "layer_replication",
                          "alora_invocation_tokens", "invocation_string", "arrow_config", "kasa_config"}) {
    if (is_turned_on(find_member(config, key))) throw ModelError(concat(key, " is set, which is not supported"));
  }
  // The other ways to start an adapter take it out of the model's own weights.
  const nlohmann::json* start = find_member(config, "init_lora_weights");
  if (start != nullptr && !start->is_boolean() && *start != "gaussian" && *start != "eva" && *start != "orthogonal") {
    throw ModelError("init_lora_weights is " + printable(start->dump()) +
                     ", which changes the base model; have peft convert it to a plain LoRA");
  }
}

double read_alpha(const nlohmann::json* value, const std::string& key) {
  if (value == nullptr || !value->is_number() || *value == 0) throw ModelError(key + " must be a number other than 0");
  return value->get<double>();
}

// peft takes regular expressions, but what it writes itself only spells out the end of a name.
std::string read_name_ending(const std::string& pattern) {
  std::string ending = pattern;
  std::erase(ending, '\\');
  if (ending.starts_with(".*.")) ending.erase(0, 3);
  if (ending.starts_with('^')) ending.erase(0, 1);
  if (ending.find_first_of("*+?|()[]{}^$") == std::string::npos) return ending;
  throw ModelError("alpha_pattern has the regular expression " + printable(pattern) + ", and only names are supported");
}

}  // namespace

double PeftConfig::alpha_of(const std::string& module) const {
  std::optional<double> found;
  for (const auto& [ending, value] : alpha_pattern) {
    if (module != ending && !module.ends_with("." + ending)) continue;
    if (found && found != value) throw ModelError("alpha_pattern gives " + printable(module) + " two alphas");
    found = value;
  }
  return found.value_or(alpha);
}

PeftConfig read_peft_config(const std::filesystem::path& path) {
  const nlohmann::json config = read_json_object(path);
  refuse_other_methods(config);
  PeftConfig result{read_alpha(find_member(config, "lora_alpha"), "lora_alpha"),
                    is_turned_on(find_member(config, "use_rslora"))};
  if (const nlohmann::json* pattern = find_member(config, "alpha_pattern")) {
    if (!pattern->is_object()) throw ModelError("alpha_pattern must be an object");
    for (const auto& [key, value] : pattern->items()) {
      result.alpha_pattern.emplace_back(read_name_ending(key), read_alpha(&value, "each of alpha_pattern's values"));
    }
  }
  return result;
}

}  // namespace outrider::engine
