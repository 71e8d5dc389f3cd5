// Drives a loaded model and its drafter by hand, with no scheduler.
#pragma once

#include <span>
#include <vector>

#include "engine/loaded_model.h"

namespace outrider::testing {

struct Drafts {
  std::vector<TokenId> tokens;
  std::vector<float> confidences;
  std::vector<std::vector<float>> logits;
};

// Holds a slot and pages of the model, which must outlive it.
class DraftSequence {
 public:
  explicit DraftSequence(engine::LoadedModel& model) : model_(model), slot_(model.caches.slots.allocate()) {}
  DraftSequence(const DraftSequence&) = delete;
  DraftSequence& operator=(const DraftSequence&) = delete;
  ~DraftSequence();

  // Runs the target over the tokens, in as few steps as the plan allows.
  void feed(std::span<const TokenId> tokens);
  // Runs one verification step over an anchor and its drafts, and takes back all but `num_accepted` of those.
  void verify(std::span<const TokenId> tokens, int num_accepted);

  // Valid until the next call on this sequence.
  [[nodiscard]] engine::DraftRequest request(TokenId anchor, int num_drafts);
  // What the drafter last chose for this sequence, without the logits.
  [[nodiscard]] Drafts read(int num_drafts) const;
  // Drafts greedily and alone. `num_logits` is the size of the drafter's vocabulary.
  [[nodiscard]] Drafts draft(TokenId anchor, int num_drafts, int num_logits);

 private:
  void step(std::span<const TokenId> tokens, int num_drafts);
  void cover(int num_positions);

  engine::LoadedModel& model_;
  int slot_;
  std::vector<int32_t> pages_;
  int position_ = 0;
  int num_accepted_drafts_ = 0;
};

}  // namespace outrider::testing
