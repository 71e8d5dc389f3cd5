// Drafts one token a pass, each at the anchor's position, from the target's keys and values before it. The first pass
// pairs the anchor with the target's last hidden state, and each later one pairs a draft with the assistant's own.
#include <algorithm>
#include <functional>
#include <utility>

#include "speculative/network_drafter.h"

namespace outrider::speculative {
namespace {

class AssistantDrafter final : public engine::Drafter {
 public:
  AssistantDrafter(engine::DrafterInfo info, const engine::ModelFile& file, const DraftDescription& description,
                   const engine::DraftTarget& target)
      : info_(std::move(info)),
        parts_(std::get<Assistant>(description.parts)),
        network_(file, description, target),
        hidden_{network_.buffers.normed, parts_.target_width,
                target.caches.slots.view(target.plan.slots.first_draft_layer())} {
    target.decoder.set_upkeep([this] { network_.backend.remember(hidden_); });
  }

  [[nodiscard]] const engine::DrafterInfo& info() const override { return info_; }

  std::vector<std::vector<TokenId>> propose(std::span<const engine::DraftRequest> requests) override {
    // With the longest first, a sequence has the same row in every pass, and finds there what the last one left.
    std::vector<engine::DraftRequest> sorted(requests.begin(), requests.end());
    std::ranges::stable_sort(sorted, std::greater(), &engine::DraftRequest::num_drafts);
    draft_in_passes(network_.backend, sorted, /*advances=*/false, [this](int index) { draft(index); });
    return draft_registers(requests);
  }

 private:
  void draft(int index) const {
    index == 1 ? pair_with_target_state() : pair_with_own_state();
    network_.start_stream(parts_.projection_in);
    network_.layers.run_layers();
    kernels::DraftOp op = network_.draft_op();
    op.first_index = index;
    network_.backend.draft(op);
  }

  void pair_with_target_state() const {
    embed_into(network_.buffers.mixed, parts_.target_width);
    network_.backend.pair_with_previous(
        {.embedded = network_.buffers.mixed, .hidden = hidden_, .output = network_.features});
  }

  void pair_with_own_state() const {
    const size_t half_bytes = dtype_bytes(network_.backend.activation_type(), parts_.target_width);
    const int stride = 2 * parts_.target_width;
    kernels::Stream stream = raw_stream({static_cast<std::byte*>(network_.features.data) + half_bytes}, stride);
    stream.normed = network_.buffers.mixed;  // the usual buffer is the input
    stream.replaces = true;
    network_.backend.project_into_stream(network_.weights[parts_.projection_out], nullptr, network_.buffers.normed,
                                         stream);
    embed_into(network_.features, stride);
  }

  void embed_into(kernels::Activations rows, int stride) const {
    kernels::Stream stream = raw_stream(rows, stride);
    stream.gain = network_.model.embedding_gain;
    network_.backend.embed(network_.weights[network_.model.embedding], stream);
  }

  // A stream of the target's width, of which only the tap is wanted.
  [[nodiscard]] kernels::Stream raw_stream(kernels::Activations rows, int stride) const {
    kernels::Stream stream = network_.layers.stream_into(parts_.idle_norm);
    stream.tap = rows;
    stream.tap_stride = stride;
    return stream;
  }

  engine::DrafterInfo info_;
  Assistant parts_;
  DraftNetwork network_;
  kernels::HiddenRows hidden_;
};

}  // namespace

std::unique_ptr<engine::Drafter> make_assistant_drafter(engine::DrafterInfo info, const engine::ModelFile& file,
                                                        const DraftDescription& description,
                                                        const engine::DraftTarget& target) {
  return std::make_unique<AssistantDrafter>(std::move(info), file, description, target);
}

}  // namespace outrider::speculative
