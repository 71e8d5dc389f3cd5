// Gemma 4's assistant: a few narrow layers that have queries only, and read the target's caches.
#include "engine/concat.h"
#include "engine/models/families.h"
#include "kernels/step.h"
#include "speculative/draft_reader.h"

namespace outrider::speculative {

DraftDescription describe_assistant(const engine::ModelFile& file, const TargetHeader& target) {
  using engine::concat;
  using engine::ModelError;

  if (target.model.architecture != "gemma4") {
    throw ModelError(concat("it assists gemma4 models, but the target is ", target.model.architecture));
  }
  DraftDescription draft{.type = config::DraftType::kMtp, .max_drafts = kernels::kMaxDrafts};
  DraftReader reader(file, target, draft, "embedding_length_out");
  engine::HeaderReader& header = reader.header();
  engine::ModelDescription& network = draft.network;
  const int target_width = target.model.width;
  if (network.width > target_width) {
    throw ModelError(concat("its layers are ", network.width, " wide, which is more than the target's ", target_width));
  }

  network.embedding = reader.borrow(target.model.embedding);
  network.embedding_gain = target.model.embedding_gain;
  draft.parts =
      Assistant{.target_width = target_width,
                .projection_in = header.stacked_matrix({{"nextn.pre_projection", network.width}}, 2 * target_width),
                .projection_out = header.stacked_matrix({{"nextn.post_projection", target_width}}, network.width),
                .idle_norm = header.add_vector({.num_values = target_width})};
  const int num_layers = header.integer("block_count", {1, engine::kMaxLayers});
  for (int layer = 0; layer < num_layers; ++layer) {
    network.layers.push_back(describe_gemma4_reading_layer(header, layer, target.model));
    std::get<engine::AttentionBlock>(network.layers.back().mixer).sees_only_earlier = true;
  }
  if (network.experts) throw ModelError("experts are not supported in an assistant");
  network.output_norm = header.vector("output_norm.weight", {network.width});
  network.head.matrix = header.stacked_matrix({{"token_embd", reader.num_head_outputs()}}, network.width);

  // These only serve to leave out most rows of the head, which is computed whole.
  for (const engine::TensorInfo& tensor : file.tensors()) {
    if (tensor.name.starts_with("masked_embd_")) header.take_tensor(tensor.name, tensor.dims);
  }
  reader.refuse_unused_tensors("");
  return draft;
}

}  // namespace outrider::speculative
