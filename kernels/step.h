// The ragged batch that ops work on.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/dtype.h"

namespace outrider::kernels {

inline constexpr int kPageTokens = 64;  // tokens in one page of the KV cache

// In steps of up to this many rows, a row's result is the same bit for bit whatever its companions are, and whether
// its sequence's rows come in one step or in several.
inline constexpr int kInvariantRows = 16;

// Stands for the token that Backend::sample last chose for the sequence's slot. It lets the host queue a step before
// it has seen the previous one's result.
inline constexpr TokenId kLastSampled = -1;

// Consecutive tokens of one sequence.
struct Run {
  int num_rows = 0;
  int first_position = 0;  // tokens already in the caches; at 0, the slot's recurrent state counts as zero
  int slot = 0;            // index of the recurrent state and of the last sampled token; unique within a step
  int first_page = 0;      // where the sequence's page table starts in StepLayout::pages
};

struct StepLayout {
  std::vector<Run> runs;             // their rows lie end to end, in this order
  std::vector<TokenId> tokens;       // one a row
  std::vector<int32_t> pages;        // for each run, ceil((first_position + num_rows) / kPageTokens) page numbers
  std::vector<int32_t> output_rows;  // the rows that need logits

  [[nodiscard]] int num_rows() const { return static_cast<int>(tokens.size()); }
};

}  // namespace outrider::kernels
