#include "engine/quantize/tensor_types.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

#include "engine/formats/indexed_model.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

// Another architecture may have matrices that must not be quantised, and its name alone does not tell which.
constexpr auto kKnownArchitectures = std::to_array<std::string_view>(
    {"llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "gpt-oss", "bert"});

// Small, or used other than in a product.
constexpr auto kKeptMatrices =
    std::to_array<std::string_view>({"_norm.weight", "ffn_gate_inp.weight", "ssm_conv1d", "per_layer_model_proj",
                                     "position_embd.weight", "token_types.weight"});

bool is_embedding(const std::string& name) {
  return name == "token_embd.weight" || name == "per_layer_token_embd.weight";
}
bool has_blocks(DType type) { return dtype_info(type).block_values > 1; }

// -1 for a tensor outside the layers.
int layer_in_name(const std::string& name) {
  int layer = -1;
  if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), layer);
  return layer;
}

bool matches_pattern(const std::string& pattern, const std::string& name) {
  const auto units = [](const std::string& text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); };
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
      pcre2_compile(units(pattern), pattern.size(), PCRE2_CASELESS, &error, &offset, nullptr), pcre2_code_free);
  if (!code) throw std::invalid_argument("--tensor-type: " + printable(pattern) + " is not a regular expression");
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  return pcre2_match(code.get(), units(name), name.size(), 0, 0, match.get(), nullptr) >= 0;
}

class TypeChooser {
 public:
  TypeChooser(const ModelFile& file, const QuantizeOptions& options)
      : options_(options),
        metadata_(file.metadata()),
        architecture_(metadata_.text("general.architecture").value_or("")),
        has_tied_head_(file.find_tensor("output.weight") == nullptr) {
    check_architecture();
    num_layers_ = count("block_count");
    const int num_heads_per_kv_head = count("attention.head_count") / std::max(count("attention.head_count_kv"), 1);
    const bool is_dense_family = architecture_ == "qwen2" || (architecture_ == "llama" && num_heads_per_kv_head > 1);
    facts_ = {num_heads_per_kv_head, count("expert_count"), is_dense_family && num_layers_ == 80};
    for (const TensorInfo& tensor : file.tensors()) num_values_ += role_of(tensor.name) == TensorRole::kValues ? 1 : 0;
  }

  // For each tensor in turn.
  PlannedTensor plan(const TensorInfo& tensor) {
    if (tensor.name == "d2t") throw ModelError("a drafter with a reduced vocabulary (tensor d2t) cannot be quantised");
    if (is_kept(tensor)) return {tensor, tensor};
    const DType wanted = wanted_type(tensor);
    const DType type = fitting_type(wanted, tensor.dims.front());
    if (type != tensor.type && has_blocks(tensor.type) && !options_.allows_requantizing) {
      throw ModelError("tensor " + printable(tensor.name) + " is already " + std::string(dtype_info(tensor.type).name) +
                       ", and quantising twice loses more; start from a 16-bit model, or give --allow-requantize");
    }
    return {tensor, describe_tensor(tensor.name, type, tensor.dims), type != wanted};
  }

 private:
  void check_architecture() const {
    if (std::ranges::count(kKnownArchitectures, architecture_) > 0) return;
    std::string message = "the architecture " + printable(architecture_) + " cannot be quantised, only";
    for (const std::string_view& known : kKnownArchitectures) {
      message.append(&known == kKnownArchitectures.data() ? " " : ", ").append(known);
    }
    throw ModelError(message);
  }

  // The first layer's, if the key has a value for each. 0 if it is absent.
  [[nodiscard]] int count(const std::string& key) const {
    const std::string full_key = architecture_ + "." + key;
    const auto* by_layer = std::get_if<std::vector<int64_t>>(metadata_.find(full_key));
    const int64_t value =
        by_layer != nullptr && !by_layer->empty() ? by_layer->front() : metadata_.integer(full_key).value_or(0);
    return static_cast<int>(std::clamp<int64_t>(value, 0, 1 << 24));
  }

  [[nodiscard]] TensorRole role_of(const std::string& name) const {
    if (name == "output.weight" || (has_tied_head_ && is_embedding(name))) return TensorRole::kHead;
    if (name.ends_with("attn_v.weight") || name.ends_with("attn_qkv.weight")) return TensorRole::kValues;
    if (name.ends_with("attn_k.weight")) return TensorRole::kKeys;
    if (name.ends_with("attn_output.weight")) return TensorRole::kAttentionOutput;
    return name.find("ffn_down") != std::string::npos ? TensorRole::kDown : TensorRole::kOther;
  }

  // A model that is published in MXFP4 was trained for it, so any other type is larger or worse.
  [[nodiscard]] bool is_kept(const TensorInfo& tensor) const {
    const auto is_in_name = [&](std::string_view part) { return tensor.name.find(part) != std::string::npos; };
    return tensor.dims.size() < 2 || !tensor.name.ends_with("weight") ||
           std::ranges::any_of(kKeptMatrices, is_in_name) || (options_.leaves_head && tensor.name == "output.weight") ||
           (tensor.type == DType::kMXFP4 && !options_.allows_requantizing);
  }

  DType wanted_type(const TensorInfo& tensor) {
    TensorPlace place{role_of(tensor.name), layer_in_name(tensor.name), num_layers_};
    if (place.role == TensorRole::kValues) place = {place.role, num_values_seen_++, num_values_};

    if (options_.embedding_type && is_embedding(tensor.name)) return *options_.embedding_type;
    if (options_.head_type && place.role == TensorRole::kHead) return *options_.head_type;
    for (const auto& [pattern, type] : options_.overrides) {
      if (matches_pattern(pattern, tensor.name)) return type;
    }
    const DType usual_type = options_.mix.usual_type;
    if (options_.is_pure || !has_blocks(usual_type)) return usual_type;
    return mixed_type(options_.mix, place, facts_);
  }

  const QuantizeOptions& options_;
  const Metadata& metadata_;
  std::string architecture_;
  bool has_tied_head_;
  MixFacts facts_;
  int num_layers_ = 0;
  int num_values_ = 0;  // value projections
  int num_values_seen_ = 0;
};

}  // namespace

std::vector<PlannedTensor> plan_tensor_types(const ModelFile& file, const QuantizeOptions& options) {
  TypeChooser chooser(file, options);
  std::map<std::pair<int, std::string>, const TensorInfo*> in_order;
  for (const TensorInfo& tensor : file.tensors()) in_order[{layer_in_name(tensor.name), tensor.name}] = &tensor;
  std::vector<PlannedTensor> plan;
  plan.reserve(in_order.size());
  for (const auto& [place, tensor] : in_order) plan.push_back(chooser.plan(*tensor));
  if (plan.empty()) throw ModelError("it has no tensors");
  return plan;
}

}  // namespace outrider::engine
