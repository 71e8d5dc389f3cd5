// A step's layout turned into work lists, once, for all layers' kernels to read from device memory. Since the counts
// live there too, one recorded graph serves every step of a similar size.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/target.h"

namespace outrider::kernels::cuda {

// Runs of up to this many rows take the decode kernels, and longer ones the prefill kernels.
inline constexpr int kMaxShortRunRows = kInvariantRows;
inline constexpr int kDeltaChunkRows = 64;
// Query rows (tokens times the heads that share a KV head) in one attention item.
inline constexpr int kShortAttentionRows = 64;
inline constexpr int kLongAttentionRows = 128;

struct ItemCounts {
  int num_short_items;
  int num_long_items;
};

struct StepCounts {
  int num_rows;
  int num_outputs;
  int num_short_runs;
  int num_long_runs;
  ItemCounts paged_items;
  ItemCounts ring_items;
  int num_spill_copies;
  int num_split_rows;
  int num_chunks;
};

struct alignas(16) RowPlan {
  TokenId token;
  int position;
  int slot;
  int page;
};

struct alignas(16) RunPlan {
  int first_row;
  int num_rows;
  int first_position;
  int slot;
  int first_chunk;  // long runs only
  int num_drafts;
  int num_accepted_drafts;
};

// Some of a run's queries against some of its pages, for each KV head.
struct alignas(16) AttentionItem {
  int first_row;  // the run's
  int first_position;
  int num_rows;
  int first_query;  // query q is token q / group, head q % group of the KV head's group
  int end_query;
  int page_table;  // where the run's starts in StepPlan::pages; for a ring, the slot
  int first_page;  // these count from the start of the sequence
  int end_page;
  int page_step;         // above 1 only for the decode kernel
  int end_spilled_page;  // a ring's page before this one is spilled, to page + spill_offset
  int spill_offset;
  int first_partial;  // short runs: token t's result goes to partial row first_partial + t * num_splits
  int num_splits;
  int has_new_rows;  // short runs: whether any of its pages holds some of the run
};

// A row of a short run, whose attention is merged from partial rows.
struct alignas(16) SplitRow {
  int row;
  int first_partial;
  int num_splits;
};

// The work of the layers that have one shape of attention.
struct AttentionLists {
  SplitRow* split_rows;
  AttentionItem* long_items;
  AttentionItem* short_items;
};

// What a row needs beside its RowPlan to be written to a ring. kernels/ring.h says what is spilled.
struct alignas(8) RingRow {
  int num_later_rows;  // in its run
  int spilled_page;    // or -1
};

struct SpillCopy {
  int slot;
  int page;  // of the sequence
  int spilled_page;
};

struct DeltaChunk {
  int long_run;
  int first_token;  // within the run
};

struct StepPlan {
  StepCounts* counts;
  int* output_rows;
  int* second_segment_positions;  // by slot
  RunPlan* short_runs;
  RunPlan* long_runs;
  SampleSettings* draft_sampling;  // for each run of a drafter's pass
  float* adapter_scales;           // [slots][num_adapters], for the step's runs
  DeltaChunk* chunks;
  RowPlan* rows;
  RingRow* ring_rows;
  SpillCopy* spill_copies;
  AttentionLists paged;
  AttentionLists ring;
  int32_t* pages;
};

inline bool is_short(const Run& run) { return run.num_rows <= kMaxShortRunRows; }
inline int num_pages_for(int num_tokens) { return ceil_div(num_tokens, kPageTokens); }

// The tokens that each slot keeps on the device: the last sampled one, then its drafts.
inline constexpr int kSlotTokens = 1 + kMaxDrafts;

__host__ __device__ inline TokenId resolve_token(const RowPlan& row, const TokenId* slot_tokens) {
  return row.token >= 0 ? row.token : slot_tokens[row.slot * kSlotTokens + kLastSampled - row.token];
}

// The most that a step within the limits can need.
int max_short_rows(const StepLimits& limits);
int max_long_runs(const StepLimits& limits);
int max_delta_chunks(const StepLimits& limits);

StepPlan carve_step_plan(const StepLimits& limits, Carver& carver);

// Fills a plan in host memory. Throws BackendError if the layout is past the limits.
void write_step_plan(const StepLayout& layout, const StepLimits& limits, int num_multiprocessors, Target target,
                     const StepPlan& plan);

}  // namespace outrider::kernels::cuda
