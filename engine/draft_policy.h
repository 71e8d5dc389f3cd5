// What the step loop asks about the lengths of drafts. speculative/ implements it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "config/draft_settings.h"
#include "kernels/step.h"

namespace outrider::engine {

// One decoding sequence in one step.
struct RoundEntry {
  uint64_t sequence_id = 0;
  int slot = 0;
  int max_length = 0;  // what the drafter and the sequence's end allow
  int length = 0;      // drafts to verify: the policy's choice, which the step loop may lower
  int num_proposed = 0;
  bool is_cut = false;  // --spec-draft-p-min ended the draft at `length`
  int num_accepted = 0;
  std::array<float, kernels::kMaxDrafts> confidences{};  // of the proposed drafts, if Round::has_confidences
  bool is_steered = false;                               // as in Sequence
};

// The decoding part of a step, with drafts or without.
struct Round {
  std::vector<RoundEntry> entries;
  int num_spare_rows = 0;  // the lengths add up to no more
  int64_t num_context_tokens = 0;
  bool is_probe = false;  // the policy's own note: the round is not expected to pay
  bool has_confidences = false;

  [[nodiscard]] bool has_drafts() const {
    for (const RoundEntry& entry : entries) {
      if (entry.length > 0) return true;
    }
    return false;
  }
};

// A length is 0, or from --spec-draft-n-min to the entry's max_length.
class DraftPolicy {
 public:
  DraftPolicy() = default;
  DraftPolicy(const DraftPolicy&) = delete;
  DraftPolicy& operator=(const DraftPolicy&) = delete;
  virtual ~DraftPolicy() = default;

  // Sets the lengths before drafting. It is also asked about rounds that are never run.
  virtual void choose(Round& round) const = 0;
  // Whether `trim` is likely to save more than waiting for the drafts costs.
  [[nodiscard]] virtual bool wants_confidences(const Round& /*round*/) const { return false; }
  // May lower the lengths, now that the confidences are known.
  virtual void trim(Round& /*round*/) const {}
  // The outcome of every step that decodes. `seconds` is 0 where prompts shared the step.
  virtual void observe(const Round& /*round*/, double /*seconds*/) {}
};

// What an engine needs besides the model's drafter. Without a policy it never drafts.
struct Drafting {
  config::DraftSettings settings;
  std::unique_ptr<DraftPolicy> policy;
};

// Times from the warm-up, at next to no context.
struct MeasuredCosts {
  struct Sample {
    int num_runs = 0;
    int count = 0;
    double seconds = 0;
  };

  // `count` is the rows of a target's step. They rise from 1, each over as few runs as hold them.
  std::vector<Sample> steps;
  Sample plain_step;  // one row a run, with a count that `steps` has
  // `count` is each run's drafts: the fewest and the most, in that order, for rising numbers of runs from 1.
  std::vector<std::array<Sample, 2>> drafts;
};

}  // namespace outrider::engine
