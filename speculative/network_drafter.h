// What the drafters on the device share: their memory, and the making of a pass.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "engine/drafter_source.h"
#include "speculative/draft_description.h"

namespace outrider::speculative {

// A drafter's network on the device. It works in the target's buffers, and its cache is part of the target's pages.
struct DraftNetwork {
  DraftNetwork(const engine::ModelFile& file, const DraftDescription& description, const engine::DraftTarget& target);

  // Makes the stream into the first layer from the features.
  void start_stream(engine::MatrixId projection) const;
  // An op that reads the normed rows, with the head, the token ids and the logits filled in.
  [[nodiscard]] kernels::DraftOp draft_op() const;

  kernels::Backend& backend;
  const engine::ModelDescription model;
  const engine::Weights weights;
  const engine::Buffer memory;
  const kernels::Activations features;  // [rows][DraftNeeds::feature_width]
  const TokenId* const token_ids;       // or null
  const engine::StepBuffers buffers;
  const engine::LayerRunner layers;
};

// Adds a run of `tokens` from `first_position` to a drafter's pass.
void add_run(kernels::StepLayout& pass, const engine::DraftRequest& request, int first_position,
             std::span<const TokenId> tokens);

// For a drafter of one token a pass. `queue_ops` gets the draft's number, from 1. A sequence's row holds its anchor or
// its last draft, at that token's own position if `advances`, and otherwise at the anchor's.
void draft_in_passes(kernels::Backend& backend, std::span<const engine::DraftRequest> requests, bool advances,
                     const std::function<void(int)>& queue_ops);

// What Drafter::propose returns for drafts that are on the device.
std::vector<std::vector<TokenId>> draft_registers(std::span<const engine::DraftRequest> requests);

std::unique_ptr<engine::Drafter> make_mtp_drafter(engine::DrafterInfo info, const engine::ModelFile& file,
                                                  const DraftDescription& description,
                                                  const engine::DraftTarget& target);
std::unique_ptr<engine::Drafter> make_assistant_drafter(engine::DrafterInfo info, const engine::ModelFile& file,
                                                        const DraftDescription& description,
                                                        const engine::DraftTarget& target);
std::unique_ptr<engine::Drafter> make_block_drafter(engine::DrafterInfo info, const engine::ModelFile& file,
                                                    const DraftDescription& description,
                                                    const engine::DraftTarget& target);

}  // namespace outrider::speculative
