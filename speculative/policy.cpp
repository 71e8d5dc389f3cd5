#include "speculative/policy.h"

#include <algorithm>
#include <span>

#include "speculative/policy_acceptance.h"
#include "speculative/policy_costs.h"

namespace outrider::speculative {
namespace {

using engine::Round;
using engine::RoundEntry;

// The best of many noisy estimates flatters, so a round must promise this much more than a plain step.
constexpr double kMinGain = 1.03;
// Below this gain it matters what a plain step really costs, so one is timed now and then.
constexpr double kSafeGain = 1.25;
constexpr float kMinSurvival = 0.02F;
// The share of the time that probes may lose. It halves as they keep failing.
constexpr double kMaxProbeShare = 0.005;
constexpr double kMinProbeShare = 0.0025;
constexpr double kProbeBackoff = 0.85;
// Confidences are worth a wait only if verifying the drafts is this share of the round.
constexpr double kMinVerifyingShare = 0.05;
// Where they will be read, a round may take this much longer for the chance of confident drafts further on.
constexpr double kDeepeningCost = 1.03;

// Deals out the spare rows one at a time, after a first helping of `min_length`.
void share_rows(Round& round, int min_length, int max_length) {
  int num_rows = round.num_spare_rows;
  for (int length = min_length; length <= max_length; ++length) {
    for (RoundEntry& entry : round.entries) {
      const int num_added = length - entry.length;
      if (length > entry.max_length || num_added > num_rows) continue;
      entry.length = length;
      num_rows -= num_added;
    }
  }
}

class FixedPolicy final : public engine::DraftPolicy {
 public:
  explicit FixedPolicy(int min_length) : min_length_(std::max(min_length, 1)) {}

  void choose(Round& round) const override { share_rows(round, min_length_, kernels::kMaxDrafts); }

 private:
  int min_length_;
};

// Making one sequence's draft longer: from nothing to the least length, or by one.
struct Extension {
  int entry = 0;
  int length = 0;
  int num_rows = 0;
  float num_tokens = 0;  // expected
  float tokens_per_row = 0;
};

// The first `num_extensions` of a list, less those longer than `longest`.
struct Choice {
  size_t num_extensions = 0;
  int longest = 0;
  double tokens_per_second = 0;
};

Load load_of(const Round& round) { return {static_cast<int>(round.entries.size()), round.num_context_tokens}; }

DraftWork work_of(const Round& round, int RoundEntry::*num_proposed = &RoundEntry::num_proposed) {
  DraftWork work;
  for (const RoundEntry& entry : round.entries) {
    work.num_verified += entry.length;
    work.num_drafting_runs += entry.*num_proposed > 0 ? 1 : 0;
    work.longest = std::max(work.longest, entry.*num_proposed);
  }
  return work;
}

void apply(const Choice& choice, std::span<const Extension> extensions, Round& round) {
  for (RoundEntry& entry : round.entries) entry.length = 0;
  for (const Extension& extension : extensions.first(choice.num_extensions)) {
    if (extension.length <= choice.longest) round.entries[extension.entry].length = extension.length;
  }
}

// Costs have cliffs, so every number of rows is tried. `drafted` is the drafter's work if that is done already.
Choice best_choice(std::span<const Extension> extensions, int longest, const Round& round, const CostModel::View& costs,
                   const DraftWork* drafted) {
  auto num_tokens = static_cast<double>(round.entries.size());
  DraftWork work = drafted != nullptr ? DraftWork{0, drafted->num_drafting_runs, drafted->longest} : DraftWork{};
  Choice best{0, longest, num_tokens / costs.seconds(work)};
  for (size_t i = 0; i < extensions.size(); ++i) {
    const Extension& extension = extensions[i];
    if (extension.length > longest) continue;
    work.num_verified += extension.num_rows;
    if (work.num_verified > round.num_spare_rows) break;
    if (drafted == nullptr) {
      work.num_drafting_runs += extension.length == extension.num_rows ? 1 : 0;
      work.longest = std::max(work.longest, extension.length);
    }
    num_tokens += extension.num_tokens;
    const double seconds = costs.seconds(work);
    if (num_tokens > best.tokens_per_second * seconds) best = {i + 1, longest, num_tokens / seconds};
  }
  return best;
}

// Drafts further, as far as that is nearly free.
void deepen(Round& round, const CostModel::View& costs) {
  DraftWork work = work_of(round, &RoundEntry::length);
  const double max_seconds = kDeepeningCost * costs.seconds(work);
  while (work.longest < kernels::kMaxDrafts &&
         costs.seconds({work.num_verified, work.num_drafting_runs, work.longest + 1}) <= max_seconds)
    ++work.longest;
  for (int length = 2; length <= work.longest; ++length) {
    for (RoundEntry& entry : round.entries) {
      if (entry.length != length - 1 || length > entry.max_length || work.num_verified == round.num_spare_rows)
        continue;
      ++entry.length;
      ++work.num_verified;
    }
  }
}

class AdaptivePolicy final : public engine::DraftPolicy {
 public:
  AdaptivePolicy(const engine::MeasuredCosts& costs, PolicyLimits limits)
      : min_length_(std::max(limits.min_length, 1)),
        costs_(costs, limits.max_runs, limits.max_rows),
        free_(limits.max_runs, /*is_for_steered=*/false),
        steered_(limits.max_runs, /*is_for_steered=*/true) {}

  void choose(Round& round) const override {
    const CostModel::View costs = costs_.at(load_of(round));
    const std::vector<Extension> extensions = list_extensions(round);
    Choice best;
    for (int longest = min_length_; longest <= kernels::kMaxDrafts; ++longest) {
      const Choice choice = best_choice(extensions, longest, round, costs, nullptr);
      if (choice.tokens_per_second > best.tokens_per_second) best = choice;
      if (std::ranges::find(extensions, longest + 1, &Extension::length) == extensions.end()) break;
    }
    const double gain = best.tokens_per_second * costs.seconds({}) / static_cast<double>(round.entries.size());
    if (gain >= kMinGain) {
      if (gain * costs.sure_plain_share() < kSafeGain && !costs.knows_plain_steps()) return;
      apply(best, extensions, round);
      if (acceptance_of(round).do_confidences_tell()) deepen(round, costs);
    } else if (probe_credit_seconds_ >= 0) {
      share_rows(round, min_length_, min_length_);
      round.is_probe = true;
    }
  }

  [[nodiscard]] bool wants_confidences(const Round& round) const override {
    const AcceptanceModel& acceptance = acceptance_of(round);
    if (round.is_probe || (acceptance.knows_confidences() && !acceptance.do_confidences_tell())) return false;
    const CostModel::View costs = costs_.at(load_of(round));
    const DraftWork work = work_of(round);
    return costs.seconds({0, work.num_drafting_runs, work.longest}) < (1 - kMinVerifyingShare) * costs.seconds(work);
  }

  void trim(Round& round) const override {
    if (round.is_probe) return;
    const DraftWork drafted = work_of(round);
    const std::vector<Extension> extensions = list_extensions(round);
    apply(best_choice(extensions, drafted.longest, round, costs_.at(load_of(round)), &drafted), extensions, round);
  }

  void observe(const Round& round, double seconds) override {
    free_.observe(round);
    steered_.observe(round);
    const DraftWork work = work_of(round);
    account_for_probes(round, work, seconds);
    if (seconds > 0) costs_.observe(load_of(round), work, seconds);
  }

 private:
  [[nodiscard]] const AcceptanceModel& acceptance_of(const Round& round) const {
    return std::ranges::all_of(round.entries, &RoundEntry::is_steered) ? steered_ : free_;
  }

  // Best first. One sequence's keep their order, since a draft counts only if those before it were accepted.
  [[nodiscard]] std::vector<Extension> list_extensions(const Round& round) const {
    std::vector<Extension> extensions;
    extensions.reserve(round.entries.size() * kernels::kMaxDrafts);
    for (int index = 0; index < std::ssize(round.entries); ++index) {
      const RoundEntry& entry = round.entries[index];
      const bool is_drafted = round.has_confidences;
      const AcceptanceModel& acceptance = entry.is_steered ? steered_ : free_;
      const ByPosition chances = is_drafted ? acceptance.chances_by_confidence(entry) : acceptance.chances(entry);
      float survival = 1;
      Extension next{index};
      while (next.length < (is_drafted ? entry.length : entry.max_length)) {
        survival *= chances[next.length++];
        ++next.num_rows;
        next.num_tokens += survival;
        if (next.length < min_length_) continue;
        next.tokens_per_row = next.num_tokens / static_cast<float>(next.num_rows);
        if (next.tokens_per_row < kMinSurvival) break;
        extensions.push_back(next);
        next = {index, next.length};
      }
    }
    std::ranges::sort(extensions, std::greater(), &Extension::tokens_per_row);
    return extensions;
  }

  // Plain steps earn credit, and a probe pays what it lost against them. One that won is followed by another at once.
  void account_for_probes(const Round& round, DraftWork work, double seconds) {
    const CostModel::View costs = costs_.at(load_of(round));
    const double plain_seconds = costs.seconds({});
    if (work.longest == 0) {
      probe_credit_seconds_ = std::min(probe_credit_seconds_ + probe_share_ * plain_seconds, 0.0);
    } else if (round.is_probe) {
      double num_tokens = 0;
      for (const RoundEntry& entry : round.entries) num_tokens += 1 + entry.num_accepted;
      const double expected_seconds = costs.seconds(work);
      const double taken_seconds = seconds > 0 ? std::min(seconds, 2 * expected_seconds) : expected_seconds;
      const double lost_seconds =
          taken_seconds - plain_seconds * num_tokens / static_cast<double>(round.entries.size());
      probe_credit_seconds_ = std::min(probe_credit_seconds_ - lost_seconds, plain_seconds);
      probe_share_ = lost_seconds > 0 ? std::max(probe_share_ * kProbeBackoff, kMinProbeShare) : kMaxProbeShare;
    } else {
      probe_share_ = kMaxProbeShare;
    }
  }

  int min_length_;
  CostModel costs_;
  // A drafter knows no grammar, so how it does where one steers says little about the text in between. Those rejections
  // cost as much as any other, though, and so they are counted apart rather than left out.
  AcceptanceModel free_;
  AcceptanceModel steered_;
  double probe_credit_seconds_ = 0;
  double probe_share_ = kMaxProbeShare;
};

}  // namespace

std::unique_ptr<engine::DraftPolicy> make_fixed_policy(int min_length) {
  return std::make_unique<FixedPolicy>(min_length);
}

std::unique_ptr<engine::DraftPolicy> make_adaptive_policy(const engine::MeasuredCosts& costs, PolicyLimits limits) {
  return std::make_unique<AdaptivePolicy>(costs, limits);
}

}  // namespace outrider::speculative
