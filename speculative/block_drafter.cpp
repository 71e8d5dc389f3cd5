// Drafts a whole block in one pass. Context rows never go through the draft's layers: upkeep makes every layer's keys
// and values straight from the target's taps, and so overwrites those that a block left in the cache.
#include <algorithm>
#include <utility>

#include "speculative/network_drafter.h"

namespace outrider::speculative {
namespace {

class BlockDrafter final : public engine::Drafter {
 public:
  BlockDrafter(engine::DrafterInfo info, const engine::ModelFile& file, const DraftDescription& description,
               const engine::DraftTarget& target)
      : info_(std::move(info)),
        block_(std::get<BlockDraft>(description.parts)),
        network_(file, description, target),
        limits_(target.plan.limits) {
    info_.has_calibrated_confidence = block_.confidence_weight.has_value();
    info_.drafts_in_one_pass = true;
    const int width = network_.model.width;
    auto* columns = static_cast<std::byte*>(network_.features.data);
    for (const int layer : block_.taps) {
      target.decoder.set_tap(layer, {{columns}, static_cast<int>(block_.taps.size()) * width});
      columns += dtype_bytes(target.backend.activation_type(), width);
    }
    target.decoder.set_upkeep([this] { keep_up(); });
  }

  [[nodiscard]] const engine::DrafterInfo& info() const override { return info_; }
  [[nodiscard]] int num_positions(int max_num_drafts) const override { return block_.first_row + max_num_drafts; }

  std::vector<std::vector<TokenId>> propose(std::span<const engine::DraftRequest> requests) override {
    Requests waiting;
    for (const engine::DraftRequest& request : requests) waiting.push_back(&request);
    std::ranges::stable_sort(waiting, std::greater(), &engine::DraftRequest::num_drafts);
    while (!waiting.empty()) waiting = queue_pass(waiting);
    return draft_registers(requests);
  }

 private:
  using Requests = std::vector<const engine::DraftRequest*>;

  // All blocks of a pass are as long as the first request needs. Returns the requests that found no room.
  Requests queue_pass(const Requests& requests) {
    const int num_drafts = requests.front()->num_drafts;
    const int num_rows = num_positions(num_drafts);
    const int max_runs = std::min(limits_.max_outputs / num_drafts, limits_.max_rows / num_rows);
    std::vector<TokenId> tokens(num_rows, block_.mask_token);
    kernels::StepLayout pass{.is_drafting = true};
    Requests left_out;
    for (const engine::DraftRequest* request : requests) {
      const int end = request->position + num_rows;
      const bool fits = std::ssize(pass.runs) < max_runs && end <= limits_.max_context_tokens &&
                        engine::pages_for(end) <= std::ssize(request->pages);
      if (fits || pass.runs.empty()) {
        tokens.front() = request->anchor;
        add_run(pass, *request, request->position, tokens);
      } else {
        left_out.push_back(request);
      }
    }
    network_.backend.set_step(pass);
    network_.backend.replay(engine::kForwardReplayKey + num_drafts, [this, num_drafts] { draft(num_drafts); });
    return left_out;
  }

  void keep_up() const {
    kernels::Stream fused = network_.layers.stream_into(block_.fusion_norm);
    fused.replaces = true;
    network_.backend.project_into_stream(network_.weights[block_.fusion], nullptr, network_.features, fused);
    for (const engine::LayerDescription& layer : network_.model.layers) {
      network_.layers.write_cache(std::get<engine::AttentionBlock>(layer.mixer));
    }
  }

  void embed() const {
    const kernels::Matrix& table = network_.weights[network_.model.embedding];
    kernels::Stream stream = network_.layers.stream_into_layer(0);
    if (!block_.embedding_scale) return network_.backend.embed(table, stream);
    kernels::Stream unscaled = stream;
    unscaled.tap = network_.buffers.mixed;
    unscaled.tap_stride = network_.model.width;
    network_.backend.embed(table, unscaled);
    stream.replaces = true;
    network_.backend.project_into_stream(network_.weights[*block_.embedding_scale], nullptr, unscaled.tap, stream);
  }

  void draft(int num_drafts) const {
    const engine::Weights& weights = network_.weights;
    embed();
    network_.layers.run_layers();
    kernels::DraftOp op = network_.draft_op();
    op.first_row = block_.first_row;
    op.num_drafts = num_drafts;
    op.markov_in = weights[block_.markov_in];
    op.markov_out = weights[block_.markov_out];
    op.confidence_weight = weights[block_.confidence_weight];
    op.confidence_bias = weights[block_.confidence_bias];
    network_.backend.draft(op);
  }

  engine::DrafterInfo info_;
  BlockDraft block_;
  DraftNetwork network_;
  kernels::StepLimits limits_;
};

}  // namespace

std::unique_ptr<engine::Drafter> make_block_drafter(engine::DrafterInfo info, const engine::ModelFile& file,
                                                    const DraftDescription& description,
                                                    const engine::DraftTarget& target) {
  return std::make_unique<BlockDrafter>(std::move(info), file, description, target);
}

}  // namespace outrider::speculative
