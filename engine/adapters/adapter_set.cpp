// Matching adapters' tensors to a model's matrices.
#include "engine/adapters/adapter_set.h"

#include <algorithm>
#include <cmath>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/models/weights.h"

namespace outrider::engine {
namespace {

constexpr int kMaxRank = 4096;

// The tensors that LayerRunner multiplies by with their adapters.
constexpr auto kAdaptedTensors = std::to_array<std::string_view>(
    {"attn_q",         "attn_k",        "attn_v",         "attn_qkv",         "attn_output",   "attn_gate",
     "ssm_alpha",      "ssm_beta",      "ssm_out",        "ffn_gate",         "ffn_up",        "ffn_down",
     "ffn_gate_inp",   "ffn_gate_exps", "ffn_up_exps",    "ffn_gate_up_exps", "ffn_down_exps", "ffn_gate_inp_shexp",
     "ffn_gate_shexp", "ffn_up_shexp",  "ffn_down_shexp", "inp_gate",         "proj",          "per_layer_model_proj"});

bool can_be_adapted(const std::string& tensor) {
  return std::ranges::any_of(kAdaptedTensors, [&](std::string_view name) {
    return concat(".", tensor).ends_with(concat(".", name, ".weight"));
  });
}

void require_dims(const TensorInfo& tensor, std::vector<int64_t> dims) {
  while (dims.size() > 1 && dims.back() == 1) dims.pop_back();
  if (tensor.dims == dims) return;
  const auto text = [](const std::vector<int64_t>& shape) {
    std::string result;
    for (const int64_t dim : shape) result += concat(result.empty() ? "[" : ", ", dim);
    return result + "]";
  };
  throw ModelError(concat("tensor ", printable(tensor.name), " has shape ", text(tensor.dims),
                          " where the model needs ", text(dims), ", so the adapter is for another model"));
}

// Adapters that were extracted from a tuned model carry its norms, which tuning has often left alone.
bool repeats_norm(const ModelFile& adapter, const TensorInfo& tensor, const ModelFile& base) {
  const TensorInfo* original = base.find_tensor(tensor.name);
  if (!tensor.name.ends_with("_norm.weight") || original == nullptr || original->dims != tensor.dims) return false;
  const VectorSource source{static_cast<int>(count_values(tensor)), {{tensor.name}}};
  constexpr float kRounding = 0x1p-8F;  // of BF16
  return std::ranges::equal(read_vector(adapter, source), read_vector(base, source), [](float own, float based) {
    return std::abs(own - based) <= kRounding * std::abs(based);
  });
}

const TensorInfo& partner_of(const ModelFile& adapter, const TensorInfo& tensor, const std::string& name) {
  const TensorInfo* partner = adapter.find_tensor(name);
  if (partner == nullptr) throw ModelError(concat("tensor ", printable(tensor.name), " has no ", printable(name)));
  return *partner;
}

}  // namespace

int AdapterStack::num_groups() const {
  int count = 0;
  for (const AdapterPair& pair : pairs) count += (pair.rank + kernels::kGroupRanks - 1) / kernels::kGroupRanks;
  return count;
}

AdapterSet::AdapterSet(std::span<const config::AdapterSetting> settings, const ModelFile& base,
                       const ModelDescription& model)
    : max_outputs_(model.width) {
  for (const config::AdapterSetting& setting : settings) {
    naming_adapter(setting.path, [&] {
      files_.push_back(open_adapter(setting.path, model));
      add_adapter(base, model);
    });
  }
  for (const auto& [id, stacks] : stacks_) widen_for(id, model);
}

void AdapterSet::add_adapter(const ModelFile& base, const ModelDescription& model) {
  const ModelFile& file = *files_.back().contents;
  int num_pairs = 0;
  for (const TensorInfo& tensor : file.tensors()) {
    const bool is_a = tensor.name.ends_with(kAdapterSuffixA);
    if (!is_a && !tensor.name.ends_with(kAdapterSuffixB)) {
      if (repeats_norm(file, tensor, base)) continue;
      throw ModelError("tensor " + printable(tensor.name) +
                       " is not half of a low-rank pair, and replacing a model's tensor is not supported");
    }
    const std::string target = tensor.name.substr(0, tensor.name.size() - kAdapterSuffixA.size());
    const TensorInfo& partner = partner_of(file, tensor, concat(target, is_a ? kAdapterSuffixB : kAdapterSuffixA));
    if (!is_a) continue;
    const int64_t rank = partner.dims.front();
    if (rank > kMaxRank) {
      throw ModelError(concat("tensor ", printable(partner.name), " has rank ", rank, ", and the most is ", kMaxRank));
    }
    AdapterPair pair{static_cast<int>(files_.size()) - 1, &tensor, &partner, static_cast<int>(rank)};
    pair.factor = files_.back().factor(target, pair.rank);
    add_pair(target, pair, base, model);
    ++num_pairs;
  }
  if (num_pairs == 0) throw ModelError("it holds no low-rank pair");
}

void AdapterSet::add_pair(const std::string& target, AdapterPair pair, const ModelFile& base,
                          const ModelDescription& model) {
  bool is_placed = false;
  const auto place = [&](MatrixId id, size_t index, const AdapterStack& shape, int64_t num_tensor_rows) {
    const bool is_transposed = shape.is_table && files_.back().has_rows_for_tokens;
    require_dims(*pair.a, is_transposed ? std::vector<int64_t>{pair.rank, shape.num_inputs}
                                        : std::vector<int64_t>{shape.num_inputs, pair.rank, shape.num_experts});
    require_dims(*pair.b, {pair.rank, num_tensor_rows, shape.num_experts});
    AdapterStack& stack = stacks_[id].at(index);
    if (stack.pairs.empty()) stack = shape;
    stack.pairs.push_back(pair);
    is_placed = true;
  };
  if (target == "token_embd.weight") {
    place(model.embedding, kTable, {model.vocab_size, model.width, 1, 0, /*is_table=*/true}, model.width);
  } else if (target == "output.weight" && !model.encoder) {
    place(model.head.matrix, 0, {model.width, model.vocab_size}, model.vocab_size);
  } else if (const TensorInfo* tensor = base.find_tensor(target); tensor != nullptr && can_be_adapted(target)) {
    // One tensor may be several parts, as a fused gate and up is.
    for (size_t i = 0; i < model.matrices.size(); ++i) {
      const kernels::MatrixSpec& spec = model.matrices[i].spec;
      const std::vector<TensorRows>& parts = model.matrices[i].parts;
      for (size_t part = 0; part < parts.size(); ++part) {
        if (parts[part].tensor != target) continue;
        place(MatrixId{i}, part,
              {spec.num_inputs, spec.parts[part].num_outputs, spec.num_experts, parts[part].first_row},
              count_values(*tensor) / spec.num_inputs / spec.num_experts);
      }
    }
  }
  if (is_placed) return;
  throw ModelError(concat("it changes ", printable(target), ", which ",
                          base.find_tensor(target) == nullptr ? "the model does not have" : "is not supported"));
}

void AdapterSet::widen_for(MatrixId id, const ModelDescription& model) {
  int num_groups = 0;
  for (const AdapterStack& stack : stacks_.at(id)) num_groups += stack.num_groups();
  max_ranks_ = std::max(max_ranks_, num_groups * kernels::kGroupRanks);
  if (model.spec(id).gated) max_outputs_ = std::max(max_outputs_, 2 * model.spec(id).num_outputs());
  for (const LayerDescription& layer : model.layers) {
    const auto* block = std::get_if<ExpertsBlock>(&layer.feed_forward);
    if (block == nullptr || (block->gate_up != id && block->shared_gate_up != id)) continue;
    max_outputs_ = std::max(max_outputs_, kernels::unmixed_width(block->shape));
  }
}

void AdapterSet::widen(kernels::StepLimits& limits) const {
  limits.num_adapters = static_cast<int>(files_.size());
  limits.max_adapter_ranks = max_ranks_;
  limits.max_adapted_outputs = max_outputs_;
}

}  // namespace outrider::engine
