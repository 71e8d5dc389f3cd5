// How a run that is longer than its ring's spare room still sees its whole window.
//
// A ring ends up with a sequence's last ring_tokens positions. The pages that the run's first rows see, but that its
// last rows overwrite, are "spilled": they stand in the workspace until the next op writes and attends to a ring. Their
// old keys are copied there first, and their new ones are written there. A run of up to kInvariantRows rows spills
// nothing.
#pragma once

#include <algorithm>

#include "kernels/backend.h"

namespace outrider::kernels {

constexpr int ring_tokens(const AttentionShape& shape) { return ring_pages(shape) * kPageTokens; }

// The earliest position that a query sees.
constexpr int window_start(int window, int position) { return window > 0 ? std::max(position - window + 1, 0) : 0; }

// Pages count from the start of the sequence.
struct Spill {
  constexpr Spill(const AttentionShape& shape, const Run& run) {
    const int first_seen = window_start(shape.ring_window, run.first_position);
    const int first_kept = run.first_position + run.num_rows - ring_tokens(shape);
    first_page = first_seen / kPageTokens;
    end_page = first_kept > first_seen ? (first_kept + kPageTokens - 1) / kPageTokens : first_page;
    end_old_page = std::min(end_page, (run.first_position + kPageTokens - 1) / kPageTokens);
  }

  int first_page = 0;
  int end_old_page = 0;  // those before it hold keys of earlier steps
  int end_page = 0;
};

// A run spills fewer positions than it has rows.
constexpr int max_spilled_pages(const StepLimits& limits) {
  if (!limits.ring_attention) return 0;
  return limits.max_rows / kPageTokens + 2 * std::min(limits.max_runs, limits.max_rows / (kInvariantRows + 1));
}

}  // namespace outrider::kernels
