#include "tests/speculative/draft_rig.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace outrider::testing {

DraftSequence::~DraftSequence() {
  model_.caches.slots.release(slot_);
  for (const int32_t page : pages_) model_.caches.pages.release(page);
}

void DraftSequence::cover(int num_positions) {
  if (num_positions > model_.info.context_tokens) throw std::runtime_error("the sequence outgrows the context");
  while (std::ssize(pages_) < engine::pages_for(num_positions)) pages_.push_back(model_.caches.pages.allocate());
}

void DraftSequence::step(std::span<const TokenId> tokens, int num_drafts) {
  const int num_rows = static_cast<int>(tokens.size());
  cover(position_ + num_rows);
  const kernels::StepLayout layout{
      .runs = {{num_rows, position_, slot_, 0, num_drafts, std::exchange(num_accepted_drafts_, 0)}},
      .tokens = {tokens.begin(), tokens.end()},
      .pages = {pages_.begin(), pages_.begin() + engine::pages_for(position_ + num_rows)}};
  model_.backend->set_step(layout);
  model_.backend->sample(model_.decoder.forward(layout), {});
  static_cast<void>(model_.backend->collect());
  position_ += num_rows - num_drafts;
}

void DraftSequence::feed(std::span<const TokenId> tokens) {
  while (!tokens.empty()) {
    const size_t num_rows = std::min<size_t>(tokens.size(), model_.plan.limits.max_rows);
    step(tokens.first(num_rows), 0);
    tokens = tokens.subspan(num_rows);
  }
}

void DraftSequence::verify(std::span<const TokenId> tokens, int num_accepted) {
  step(tokens, static_cast<int>(tokens.size()) - 1);
  position_ += num_accepted;
  num_accepted_drafts_ = num_accepted;
}

engine::DraftRequest DraftSequence::request(TokenId anchor, int num_drafts) {
  cover(position_ + 1 + num_drafts);
  return {.slot = slot_, .anchor = anchor, .position = position_, .pages = pages_, .num_drafts = num_drafts};
}

Drafts DraftSequence::read(int num_drafts) const {
  const auto chosen = model_.backend->read_drafts(slot_);
  Drafts drafts;
  for (const kernels::Draft& draft : std::span(chosen).first(num_drafts)) {
    drafts.tokens.push_back(draft.token);
    drafts.confidences.push_back(draft.confidence);
  }
  return drafts;
}

Drafts DraftSequence::draft(TokenId anchor, int num_drafts, int num_logits) {
  // A pass overwrites the logits of the one before, so a drafter of many passes is run at each length in turn.
  const int drafts_per_pass = model_.drafter->info().drafts_in_one_pass ? num_drafts : 1;
  std::vector<std::vector<float>> logits;
  for (int length = drafts_per_pass; length <= num_drafts; length += drafts_per_pass) {
    const engine::DraftRequest wish = request(anchor, length);
    static_cast<void>(model_.drafter->propose({&wish, 1}));
    for (ptrdiff_t row = 0; row < drafts_per_pass; ++row) {
      model_.backend->download(std::as_writable_bytes(std::span(logits.emplace_back(num_logits))),
                               model_.decoder.buffers().logits + row * num_logits);
    }
  }
  Drafts drafts = read(num_drafts);
  drafts.logits = std::move(logits);
  return drafts;
}

}  // namespace outrider::testing
