// Qwen3.5's multi-token prediction head: one more block, stored after the trunk's.
#include <algorithm>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/models/blocks.h"
#include "engine/models/families.h"
#include "engine/models/weights.h"
#include "kernels/step.h"
#include "speculative/draft_reader.h"

namespace outrider::speculative {
namespace {

using engine::concat;
using engine::layer_tensor;
using engine::ModelError;

bool can_have_head(const std::string& architecture) { return architecture == "qwen35" || architecture == "qwen35moe"; }

void check_trunk(const engine::HeaderReader& header, int num_target_layers) {
  const int num_blocks = header.integer("block_count", {1, engine::kMaxLayers});
  const int num_layers = num_blocks - header.integer("nextn_predict_layers", {1, num_blocks});
  if (num_layers != num_target_layers) {
    throw ModelError(concat("it follows ", num_layers, " layers, but the target has ", num_target_layers));
  }
}

// Backends are prepared for one shape of experts.
void check_experts(const kernels::ExpertsShape& own, const kernels::ExpertsShape& target) {
  const auto text = [](const kernels::ExpertsShape& shape) {
    return concat(shape.num_used, " of ", shape.num_experts, " experts of width ", shape.expert_width,
                  " and a shared one of width ", shape.shared_width);
  };
  if (text(own) != text(target)) throw ModelError(concat("it uses ", text(own), ", but the target ", text(target)));
}

engine::VectorId copy_output_norm(engine::HeaderReader& header, const TargetHeader& target) {
  const auto copy = [values =
                         read_vector(target.file, target.model.vectors[static_cast<size_t>(target.model.output_norm)])](
                        std::span<float> destination) { std::ranges::copy(values, destination.begin()); };
  return header.add_vector({.num_values = target.model.width, .transform = copy});
}

}  // namespace

bool has_mtp_head(const TargetHeader& target) {
  const std::string projection = layer_tensor(static_cast<int>(target.model.layers.size()), "nextn.eh_proj.weight");
  return can_have_head(target.model.architecture) && target.file.find_tensor(projection) != nullptr;
}

DraftDescription describe_mtp(const engine::ModelFile& file, const TargetHeader& target) {
  const std::string architecture = file.metadata().text("general.architecture").value_or("");
  if (architecture != target.model.architecture) {
    throw ModelError(concat("its architecture is ", engine::printable(architecture), ", but the target's is ",
                            target.model.architecture));
  }
  if (!can_have_head(architecture)) throw ModelError("MTP heads are only supported for qwen35 and qwen35moe");

  DraftDescription draft{.type = config::DraftType::kMtp, .max_drafts = kernels::kMaxDrafts};
  DraftReader reader(file, target, draft);
  engine::HeaderReader& header = reader.header();
  const int layer = static_cast<int>(target.model.layers.size());
  const int width = target.model.width;
  check_trunk(header, layer);
  const auto own = [layer](const char* name) { return layer_tensor(layer, concat("nextn.", name)); };
  const auto own_or = [&](const char* name, const char* shared) {
    return header.has_tensor(own(name) + ".weight") ? own(name) : shared;
  };

  draft.parts = MtpHead{.embedding_norm = header.vector(own("enorm.weight"), {width}),
                        .hidden_norm = header.vector(own("hnorm.weight"), {width}),
                        .projection = header.stacked_matrix({{own("eh_proj"), width}}, 2 * width)};
  reader.add_layer(target.model.experts ? describe_qwen35moe_layer(header, layer)
                                        : describe_qwen35_layer(header, layer));
  if (draft.network.experts && target.model.experts) check_experts(*draft.network.experts, *target.model.experts);
  const std::string norm = own_or("shared_head_norm", "output_norm") + ".weight";
  draft.network.output_norm = header.has_tensor(norm) ? header.vector(norm, {width}) : copy_output_norm(header, target);
  reader.read_tables(own_or("embed_tokens", "token_embd"), own_or("shared_head_head", "output"));
  reader.refuse_unused_tensors(layer_tensor(layer, ""));
  return draft;
}

}  // namespace outrider::speculative
