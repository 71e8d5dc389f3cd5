// The two values of --spec-policy. Neither touches a device or a clock.
#pragma once

#include <memory>

#include "engine/draft_policy.h"

namespace outrider::speculative {

struct PolicyLimits {
  int max_runs = 0;
  int max_rows = 0;  // of decoding sequences, drafts included
  int min_length = 0;
};

// Every draft is as long as it may be. Where rows are short, sequences share them evenly.
std::unique_ptr<engine::DraftPolicy> make_fixed_policy(int min_length);

// Chooses the lengths that give the most expected tokens a second, down to none. While it drafts nothing, it probes
// within a small share of the time.
std::unique_ptr<engine::DraftPolicy> make_adaptive_policy(const engine::MeasuredCosts& costs, PolicyLimits limits);

}  // namespace outrider::speculative
