#include "engine/scheduler/rounds.h"

#include <algorithm>
#include <utility>

namespace outrider::engine {

Rounds::Rounds(Drafter& drafter, Drafting drafting, kernels::Backend& backend, Scheduler& scheduler)
    : drafter_(drafter),
      settings_(std::move(drafting.settings)),
      policy_(std::move(drafting.policy)),
      backend_(backend),
      scheduler_(scheduler) {}

// A drafter on the host is asked to go on from the tokens seen so far: if it can now, it most likely can next time.
bool Rounds::is_due() {
  const std::vector<Sequence*> sequences = scheduler_.decoding();
  Round round = describe(sequences);
  choose(sequences, round);
  return round.has_drafts();
}

Round Rounds::begin(std::span<Sequence* const> sequences, bool may_draft) {
  Round round = describe(sequences);
  if (!may_draft) return round;
  Proposals proposals = choose(sequences, round);
  find_pages(sequences, round);
  if (!round.has_drafts()) return round;

  for (RoundEntry& entry : round.entries) entry.num_proposed = entry.length;
  if (drafter_.info().is_on_device) {
    proposals = propose(sequences, round, &RoundEntry::length);
    if (settings_.p_min > 0 || policy_->wants_confidences(round)) read_confidences(round);
  }
  for (size_t i = 0; i < sequences.size(); ++i) {
    proposals[i].resize(round.entries[i].length);
    sequences[i]->drafts = std::move(proposals[i]);
  }
  return round;
}

Round Rounds::describe(std::span<Sequence* const> sequences) const {
  Round round{.num_spare_rows = scheduler_.num_spare_rows(static_cast<int>(sequences.size()))};
  round.entries.reserve(sequences.size());
  for (const Sequence* sequence : sequences) {
    // A round yields one token more than it accepts.
    const int room = std::max(sequence->max_tokens - sequence->num_wanted() - 1, 0);
    round.entries.push_back({sequence->id, sequence->slot, std::min(drafter_.info().max_drafts, room)});
    round.entries.back().is_steered = sequence->is_steered;
    round.num_context_tokens += sequence->num_computed;
  }
  return round;
}

Rounds::Proposals Rounds::choose(std::span<Sequence* const> sequences, Round& round) {
  Proposals proposals;
  if (!drafter_.info().is_on_device) {
    proposals = propose(sequences, round, &RoundEntry::max_length);
    for (size_t i = 0; i < proposals.size(); ++i) round.entries[i].max_length = static_cast<int>(proposals[i].size());
  }
  if (!sequences.empty()) policy_->choose(round);
  return proposals;
}

// Verification's pages come first, and then those that only spare the drafter a pass.
void Rounds::find_pages(std::span<Sequence* const> sequences, Round& round) {
  int longest = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    RoundEntry& entry = round.entries[i];
    if (entry.length > 0) shorten(entry, scheduler_.cover(*sequences[i], 1 + entry.length) - 1);
    longest = std::max(longest, entry.length);
  }
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (round.entries[i].length > 0) scheduler_.cover(*sequences[i], drafter_.num_positions(longest));
  }
}

Rounds::Proposals Rounds::propose(std::span<Sequence* const> sequences, const Round& round, int RoundEntry::*length) {
  std::vector<DraftRequest> requests;
  requests.reserve(sequences.size());
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (round.entries[i].*length == 0) continue;
    const Sequence& sequence = *sequences[i];
    const bool is_sampled =
        settings_.sampling == config::DraftSampling::kProbabilistic && !sequence.sampler.is_greedy();
    requests.push_back(
        {.sequence_id = sequence.id,
         .slot = sequence.slot,
         .anchor = sequence.tokens.back(),
         .position = static_cast<int>(sequence.tokens.size()) - 1,
         .pages = sequence.pages,
         .num_drafts = round.entries[i].*length,
         .sampling = is_sampled ? std::optional(sequence.sampler.settings(sequence.tokens.size(), sequence.slot))
                                : std::nullopt,
         .tokens = sequence.tokens});
  }
  Proposals proposals(sequences.size());
  if (requests.empty()) return proposals;
  Proposals answers = drafter_.propose(requests);
  for (size_t i = 0, next = 0; i < sequences.size(); ++i) {
    if (round.entries[i].*length > 0) proposals[i] = std::move(answers.at(next++));
  }
  return proposals;
}

void Rounds::read_confidences(Round& round) {
  for (RoundEntry& entry : round.entries) {
    if (entry.length == 0) continue;
    const std::array<kernels::Draft, kernels::kMaxDrafts> drafts = backend_.read_drafts(entry.slot);
    for (int i = 0; i < entry.num_proposed; ++i) {
      // Also turns NaN into 0.
      entry.confidences[i] = drafts[i].confidence > 0 ? std::min(drafts[i].confidence, 1.0F) : 0;
      if (i >= entry.length || entry.confidences[i] >= settings_.p_min) continue;
      shorten(entry, i);
      entry.is_cut = true;
    }
  }
  round.has_confidences = true;
  policy_->trim(round);
}

void Rounds::shorten(RoundEntry& entry, int length) const { entry.length = length < settings_.n_min ? 0 : length; }

}  // namespace outrider::engine
