#include "speculative/network_drafter.h"

#include <stdexcept>

namespace outrider::speculative {
namespace {

const TokenId* upload_token_ids(std::span<const TokenId> ids, std::byte* destination, kernels::Backend& backend) {
  if (ids.empty()) return nullptr;
  backend.upload(destination, std::as_bytes(ids));
  return reinterpret_cast<const TokenId*>(destination);
}

}  // namespace

DraftNetwork::DraftNetwork(const engine::ModelFile& file, const DraftDescription& description,
                           const engine::DraftTarget& target)
    : backend(target.backend),
      model(description.network),
      weights(file, model, target.plan.drafts.weights, backend, target.ledger,
              {&target.weights, target.drops_page_cache}),
      memory(backend, target.ledger, engine::Purpose::kDrafts, target.plan.drafts.num_bytes),
      features{memory.data() + target.plan.drafts.features},
      token_ids(upload_token_ids(description.token_ids, memory.data() + target.plan.drafts.token_ids, backend)),
      buffers(target.decoder.buffers()),
      layers(model, weights, target.caches, buffers, target.plan.drafts.max_drafts, backend) {}

void DraftNetwork::start_stream(engine::MatrixId projection) const {
  kernels::Stream stream = layers.stream_into_layer(0);
  stream.replaces = true;
  backend.project_into_stream(weights[projection], nullptr, features, stream);
}

kernels::DraftOp DraftNetwork::draft_op() const {
  return {
      .head = &weights[model.head.matrix], .hidden = buffers.normed, .token_ids = token_ids, .logits = buffers.logits};
}

void add_run(kernels::StepLayout& pass, const engine::DraftRequest& request, int first_position,
             std::span<const TokenId> tokens) {
  const int num_rows = static_cast<int>(tokens.size());
  const int num_pages = engine::pages_for(first_position + num_rows);
  if (num_pages > std::ssize(request.pages)) throw std::logic_error("drafting past a sequence's pages");
  pass.runs.push_back({num_rows, first_position, request.slot, static_cast<int>(pass.pages.size())});
  pass.tokens.insert(pass.tokens.end(), tokens.begin(), tokens.end());
  pass.pages.insert(pass.pages.end(), request.pages.begin(), request.pages.begin() + num_pages);
  if (!request.sampling && pass.draft_sampling.empty()) return;
  pass.draft_sampling.resize(pass.runs.size());  // the default settings are greedy
  if (request.sampling) pass.draft_sampling.back() = *request.sampling;
}

void draft_in_passes(kernels::Backend& backend, std::span<const engine::DraftRequest> requests, bool advances,
                     const std::function<void(int)>& queue_ops) {
  for (int index = 1;; ++index) {
    kernels::StepLayout pass{.is_drafting = true};
    for (const engine::DraftRequest& request : requests) {
      if (request.num_drafts < index) continue;
      const TokenId token = index == 1 ? request.anchor : kernels::draft_token(index - 1);
      add_run(pass, request, request.position + (advances ? index - 1 : 0), {&token, 1});
    }
    if (pass.runs.empty()) return;
    backend.set_step(pass);
    backend.replay(engine::kForwardReplayKey + index, [&] { queue_ops(index); });
  }
}

std::vector<std::vector<TokenId>> draft_registers(std::span<const engine::DraftRequest> requests) {
  std::vector<std::vector<TokenId>> drafts;
  for (const engine::DraftRequest& request : requests) {
    std::vector<TokenId>& tokens = drafts.emplace_back();
    for (int index = 1; index <= request.num_drafts; ++index) tokens.push_back(kernels::draft_token(index));
  }
  return drafts;
}

}  // namespace outrider::speculative
