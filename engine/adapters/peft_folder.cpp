// A folder that peft saved, with the names and the order of rows that a conversion to GGUF gives it.
#include <algorithm>
#include <cstring>

#include "engine/adapters/adapter_file.h"
#include "engine/adapters/peft_config.h"
#include "engine/concat.h"
#include "engine/formats/hf_tensors.h"

namespace outrider::engine {
namespace {

constexpr const char* kPeftConfigFile = "adapter_config.json";
constexpr const char* kPeftTensorsFile = "adapter_model.safetensors";

// The halves of what becomes one pair, each under the name of the weight that it changes. Experts that are modules of
// their own have one each.
struct PeftModule {
  StoredTensors a;
  StoredTensors b;
};

bool cut_ending(std::string& name, std::string_view ending) {
  if (!name.ends_with(ending)) return false;
  name.resize(name.size() - ending.size());
  return true;
}

std::string without_expert_index(std::string module) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t found = module.find(kExperts);
  if (found == std::string::npos) return module;
  const size_t first = found + kExperts.size();
  const size_t end = module.find_first_not_of("0123456789", first);
  return end == first || end == std::string::npos ? module : module.erase(first, end + 1 - first);
}

std::map<std::string, PeftModule> group_by_module(const StoredTensors& stored) {
  constexpr std::string_view kWrapper = "base_model.model.";
  std::map<std::string, PeftModule> modules;
  for (const auto& [full_name, tensor] : stored) {
    std::string name = full_name.substr(full_name.starts_with(kWrapper) ? kWrapper.size() : 0);
    if (name.ends_with(".base_layer.weight")) continue;  // peft saves an adapted embedding's frozen table too
    const bool is_a = cut_ending(name, ".lora_A.weight") || cut_ending(name, ".lora_embedding_A");
    if (!is_a && !cut_ending(name, ".lora_B.weight") && !cut_ending(name, ".lora_embedding_B")) {
      throw ModelError("tensor " + printable(full_name) +
                       " is not half of a low-rank pair, and replacing a model's tensor is not supported");
    }
    PeftModule& module = modules[without_expert_index(name)];
    StoredTensor renamed = tensor;
    renamed.name = name + ".weight";
    (is_a ? module.a : module.b).emplace(name, std::move(renamed));
  }
  return modules;
}

HfConfig conversion_config(const ModelDescription& model, bool reorders) {
  HfConfig config{.architecture = model.architecture, .num_layers = static_cast<int>(model.layers.size())};
  if (model.experts) config.num_experts = model.experts->num_experts;
  if (!reorders && model.architecture == "llama") config.architecture.clear();
  if (reorders && model.attention) {
    config.num_heads = model.attention->num_heads;
    config.num_kv_heads = model.attention->num_kv_heads;
    config.head_dim = model.attention->head_size;
  }
  if (reorders && model.delta_net) {
    config.num_delta_key_heads = model.delta_net->num_key_heads;
    config.num_delta_value_heads = model.delta_net->num_value_heads;
    config.delta_head_dim = model.delta_net->head_size;
  }
  return config;
}

// From peft's [outputs][rank][experts] to [experts][outputs][rank], for some of the outputs.
TensorData put_experts_first(const StoredTensor& stored, const TensorInfo& shown, int64_t num_experts,
                             int64_t first_output) {
  const size_t value_bytes = dtype_bytes(shown.type, 1);
  const int64_t num_values = count_values(shown) / num_experts;
  const TensorData input = stored.map();
  const TensorBuffer buffer(shown.num_bytes);
  for (int64_t expert = 0; expert < num_experts; ++expert) {
    for (int64_t i = 0; i < num_values; ++i) {
      std::memcpy(buffer.start + (expert * num_values + i) * value_bytes,
                  &input.bytes[((first_output * shown.dims[0] + i) * num_experts + expert) * value_bytes], value_bytes);
    }
  }
  return buffer.data;
}

class PeftConverter {
 public:
  PeftConverter(const ModelDescription& model, const PeftConfig& config, IndexedModel& contents, AdapterFile& adapter)
      : model_(model), config_(config), contents_(contents), adapter_(adapter) {}

  void add(std::string name, const PeftModule& module) {
    if (module.a.size() != module.b.size()) throw ModelError("module " + printable(name) + " lacks its A or its B");
    while (cut_ending(name, ".base_layer")) {  // wrappers of one module's parameters are nested
    }
    if (name.ends_with(".experts")) return add_fused_experts(name, module.a.begin()->second, module.b.begin()->second);
    // A conversion reorders the inputs of this one matrix, and the outputs of others.
    const bool reorders_a = name.ends_with("linear_attn.out_proj");
    add_half(convert(module.a, reorders_a), kAdapterSuffixA, name);
    add_half(convert(module.b, !reorders_a), kAdapterSuffixB, name);
  }

 private:
  // It is empty for a module that text does not pass through.
  [[nodiscard]] std::shared_ptr<const ModelFile> convert(const StoredTensors& stored, bool reorders) const {
    auto converted = std::make_shared<IndexedModel>("", Metadata());
    add_hf_tensors(conversion_config(model_, reorders), stored, *converted);
    return converted;
  }

  void add_half(const std::shared_ptr<const ModelFile>& converted, std::string_view suffix, const std::string& module) {
    for (const TensorInfo& tensor : converted->tensors()) {
      adapter_.alphas[tensor.name] = config_.alpha_of(module);
      TensorInfo renamed = tensor;
      renamed.name += suffix;
      contents_.add_tensor(std::move(renamed), [converted, &tensor] { return converted->read(tensor); });
    }
  }

  // The tensors' names do not say which of the experts' two parameters they change, but their shapes do. Earlier
  // versions of peft swapped inputs and outputs, which a square matrix would hide.
  void add_fused_experts(const std::string& name, StoredTensor a, const StoredTensor& b) {
    const kernels::ExpertsShape shape = model_.experts.value_or(kernels::ExpertsShape{.num_experts = 1});
    const int64_t rank = b.describe().dims[0] / shape.num_experts;
    const auto has_shape = [&](int64_t num_inputs, int64_t num_outputs) {
      return num_inputs != num_outputs && a.describe().dims == std::vector{num_inputs, rank * shape.num_experts} &&
             b.describe().dims == std::vector{rank * shape.num_experts, num_outputs};
    };
    const bool is_down = has_shape(shape.expert_width, shape.width);
    if (model_.architecture == "gpt-oss" || (!is_down && !has_shape(shape.width, int64_t{2} * shape.expert_width))) {
      throw ModelError("module " + printable(name) + " holds the experts' pairs in a layout that is not supported");
    }
    a.name = name + ".down_proj";
    const std::shared_ptr<const ModelFile> converted = convert({{a.name, a}}, /*reorders=*/false);
    if (converted->tensors().empty()) return;
    const std::string& down = converted->tensors().front().name;
    const auto add_pair = [&](const char* kind, int64_t first_output, int64_t num_outputs) {
      const std::string target = concat(down.substr(0, down.rfind("ffn_")), "ffn_", kind, "_exps.weight");
      adapter_.alphas[target] = config_.alpha_of(name + (is_down ? ".down_proj" : ".gate_up_proj"));
      contents_.add_tensor(
          describe_tensor(concat(target, kAdapterSuffixA), a.describe().type, {a.dims[0], rank, shape.num_experts}),
          [a] { return a.map(); });
      TensorInfo shown =
          describe_tensor(concat(target, kAdapterSuffixB), b.describe().type, {rank, num_outputs, shape.num_experts});
      shown.num_scratch_bytes = b.num_bytes;
      contents_.add_tensor(shown, [=] { return put_experts_first(b, shown, shape.num_experts, first_output); });
    };
    if (is_down) return add_pair("down", 0, shape.width);
    if (has_fused_gate_up()) return add_pair("gate_up", 0, int64_t{2} * shape.expert_width);
    add_pair("gate", 0, shape.expert_width);
    add_pair("up", shape.expert_width, shape.expert_width);
  }

  [[nodiscard]] bool has_fused_gate_up() const {
    return std::ranges::any_of(model_.matrices, [](const MatrixSource& matrix) {
      return !matrix.parts.empty() && matrix.parts.front().tensor.ends_with("ffn_gate_up_exps.weight");
    });
  }

  const ModelDescription& model_;
  const PeftConfig& config_;
  IndexedModel& contents_;
  AdapterFile& adapter_;
};

}  // namespace

AdapterFile open_peft_folder(const std::filesystem::path& folder, const ModelDescription& model) {
  if (model.encoder) throw ModelError("an encoder's adapter must be a GGUF file");
  const PeftConfig config = in_member(kPeftConfigFile, [&] { return read_peft_config(folder / kPeftConfigFile); });
  AdapterFile adapter{.is_rank_stabilized = config.is_rank_stabilized, .has_rows_for_tokens = false};
  auto contents = std::make_unique<IndexedModel>(folder, Metadata());
  PeftConverter converter(model, config, *contents, adapter);
  for (const auto& [name, module] : group_by_module(read_safetensors_file(folder / kPeftTensorsFile))) {
    converter.add(name, module);
  }
  adapter.contents = std::move(contents);
  return adapter;
}

}  // namespace outrider::engine
