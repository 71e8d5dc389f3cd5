// Drafts one token a pass. The head's row at position p pairs that token with the hidden state of position p - 1: the
// target's in upkeep, and the head's own from the second draft on. The next upkeep overwrites what drafting left.
#include <utility>

#include "speculative/network_drafter.h"

namespace outrider::speculative {
namespace {

class MtpDrafter final : public engine::Drafter {
 public:
  MtpDrafter(engine::DrafterInfo info, const engine::ModelFile& file, const DraftDescription& description,
             const engine::DraftTarget& target)
      : info_(std::move(info)),
        head_(std::get<MtpHead>(description.parts)),
        network_(file, description, target),
        hidden_{network_.buffers.normed, network_.model.width,
                target.caches.slots.view(target.plan.slots.first_draft_layer())} {
    target.decoder.set_upkeep([this] { keep_up(); });
  }

  [[nodiscard]] const engine::DrafterInfo& info() const override { return info_; }

  std::vector<std::vector<TokenId>> propose(std::span<const engine::DraftRequest> requests) override {
    draft_in_passes(network_.backend, requests, /*advances=*/true, [this](int index) { draft(index); });
    return draft_registers(requests);
  }

 private:
  void keep_up() const {
    pair_inputs();
    network_.backend.remember(hidden_);
    network_.start_stream(head_.projection);
    network_.layers.write_cache(std::get<engine::AttentionBlock>(network_.model.layers.front().mixer));
  }

  void draft(int index) const {
    pair_inputs();
    network_.start_stream(head_.projection);
    network_.layers.run_layers();
    network_.backend.remember(hidden_);
    kernels::DraftOp op = network_.draft_op();
    op.first_index = index;
    network_.backend.draft(op);
  }

  void pair_inputs() const {
    kernels::Stream embedded = network_.layers.stream_into(head_.embedding_norm);
    embedded.normed = network_.buffers.mixed;  // the usual buffer holds the hidden rows
    network_.backend.embed(network_.weights[network_.model.embedding], embedded);
    network_.backend.pair_with_previous({.embedded = embedded.normed,
                                         .hidden = hidden_,
                                         .norm_weight = network_.weights[head_.hidden_norm],
                                         .epsilon = network_.model.epsilon,
                                         .output = network_.features});
  }

  engine::DrafterInfo info_;
  MtpHead head_;
  DraftNetwork network_;
  kernels::HiddenRows hidden_;
};

}  // namespace

std::unique_ptr<engine::Drafter> make_mtp_drafter(engine::DrafterInfo info, const engine::ModelFile& file,
                                                  const DraftDescription& description,
                                                  const engine::DraftTarget& target) {
  return std::make_unique<MtpDrafter>(std::move(info), file, description, target);
}

}  // namespace outrider::speculative
