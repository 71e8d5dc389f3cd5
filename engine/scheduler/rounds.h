// Drafts for a step's decoding sequences: asks the policy how many, the scheduler for room, and the drafter for them.
#pragma once

#include <span>
#include <vector>

#include "engine/draft_policy.h"
#include "engine/drafter.h"
#include "engine/scheduler/scheduler.h"

namespace outrider::engine {

class Rounds {
 public:
  Rounds(Drafter& drafter, Drafting drafting, kernels::Backend& backend, Scheduler& scheduler);

  // Whether the next step looks like having drafts. If so, it must wait until the host has seen every token.
  [[nodiscard]] bool is_due();
  // Between Scheduler::begin_step and end_step. If `may_draft`, it queues the drafter's work and sets each sequence's
  // `drafts`. The result has an entry for each sequence, in order.
  [[nodiscard]] Round begin(std::span<Sequence* const> sequences, bool may_draft);
  // `round` is from `begin`, with its acceptances filled in.
  void end(const Round& round, double seconds) { policy_->observe(round, seconds); }

 private:
  using Proposals = std::vector<std::vector<TokenId>>;  // for each entry

  [[nodiscard]] Round describe(std::span<Sequence* const> sequences) const;
  // The result is empty for a drafter on the device, which is only asked once the lengths are known.
  Proposals choose(std::span<Sequence* const> sequences, Round& round);
  void find_pages(std::span<Sequence* const> sequences, Round& round);
  [[nodiscard]] Proposals propose(std::span<Sequence* const> sequences, const Round& round, int RoundEntry::*length);
  void read_confidences(Round& round);
  void shorten(RoundEntry& entry, int length) const;

  Drafter& drafter_;
  config::DraftSettings settings_;
  std::unique_ptr<DraftPolicy> policy_;
  kernels::Backend& backend_;
  Scheduler& scheduler_;
};

}  // namespace outrider::engine
