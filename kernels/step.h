// The ragged batch that ops work on.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/dtype.h"
#include "kernels/sampling.h"

namespace outrider::kernels {

inline constexpr int kPageTokens = 64;  // tokens in one page of the KV cache

// In steps of up to this many rows, a row's result is the same bit for bit whatever its companions are, and whether
// its sequence's rows come in one step or in several.
inline constexpr int kInvariantRows = 16;

// Stands for the token that Backend::sample last chose for the sequence's slot. It lets the host queue a step before
// it has seen the previous one's result.
inline constexpr TokenId kLastSampled = -1;

inline constexpr int kMaxDrafts = kInvariantRows - 1;

// Stands for the slot's draft number `index`, from 1 to kMaxDrafts, as Backend::draft last chose it.
constexpr TokenId draft_token(int index) { return kLastSampled - index; }

// Consecutive tokens of one sequence.
struct Run {
  int num_rows = 0;
  int first_position = 0;  // tokens already in the caches; at 0, the slot's recurrent state counts as zero
  int slot = 0;            // index of the recurrent state and of the last sampled token; unique within a step
  int first_page = 0;      // where the sequence's page table starts in StepLayout::pages
  // Recurrent state cannot be cut back, so a run's last `num_drafts` rows are only logged beside it. The slot's next
  // run says how many of them, from the first, were accepted, and they are folded in with the very arithmetic of plain
  // decoding. Both are at most DeltaNetShape::max_drafts, and 0 in a run of more than kInvariantRows rows.
  int num_drafts = 0;  // fewer than num_rows
  int num_accepted_drafts = 0;
  int second_segment_position = 0;  // for an encoder's pair of texts: where token type 1 starts; 0 if it never does
};

struct StepLayout {
  std::vector<Run> runs;             // their rows lie end to end, in this order
  std::vector<TokenId> tokens;       // one a row
  std::vector<int32_t> pages;        // for each run, ceil((first_position + num_rows) / kPageTokens) page numbers
  std::vector<int32_t> output_rows;  // the rows that need logits

  // A drafter's own pass: no run has more than kInvariantRows rows, attention has the shape of
  // StepLimits::draft_attention, and the pass is over when the next set_step comes, with no call to sample.
  bool is_drafting = false;
  // For Backend::draft: one for each run, or none for greedy drafts. `draw` is that of draft 1. Only it, the seed,
  // the temperature and the three cut-offs count.
  std::vector<SampleSettings> draft_sampling;
  // [runs][StepLimits::num_adapters]; empty if all would be 0.
  std::vector<float> adapter_scales;

  [[nodiscard]] int num_rows() const { return static_cast<int>(tokens.size()); }
};

}  // namespace outrider::kernels
