#include "kernels/cuda/step_plan.h"

#include <algorithm>

#include "kernels/cuda/attention_plan.h"
#include "kernels/ring.h"

namespace outrider::kernels::cuda {
namespace {

bool has_pages(const StepLimits& limits) { return limits.attention || limits.draft_attention; }

bool has_rings(const StepLimits& limits) { return limits.ring_attention || limits.draft_ring_attention; }

size_t max_pages(const StepLimits& limits) {
  return static_cast<size_t>(limits.max_runs) * num_pages_for(limits.max_context_tokens);
}

void check_limits(const StepLayout& layout, const StepLimits& limits) {
  bool fits = layout.num_rows() > 0 && layout.num_rows() <= limits.max_rows &&
              std::ssize(layout.runs) <= limits.max_runs && std::ssize(layout.output_rows) <= limits.max_outputs &&
              layout.pages.size() <= max_pages(limits);
  for (const Run& run : layout.runs) {
    fits = fits && run.slot < limits.max_runs &&
           (!has_pages(limits) || run.first_position + run.num_rows <= limits.max_context_tokens) &&
           (is_short(run) || (!layout.is_drafting && run.num_drafts == 0 && run.num_accepted_drafts == 0)) &&
           (!limits.delta_net || std::max(run.num_drafts, run.num_accepted_drafts) <= limits.delta_net->max_drafts);
  }
  if (!fits) throw BackendError("a step is empty, or larger than the backend was prepared for");
}

}  // namespace

int max_short_rows(const StepLimits& limits) { return std::min(limits.max_rows, limits.max_runs * kMaxShortRunRows); }

int max_long_runs(const StepLimits& limits) {
  return std::min(limits.max_runs, limits.max_rows / (kMaxShortRunRows + 1));
}

int max_delta_chunks(const StepLimits& limits) { return limits.max_rows / kDeltaChunkRows + max_long_runs(limits); }

StepPlan carve_step_plan(const StepLimits& limits, Carver& carver) {
  return {.counts = carver.take<StepCounts>(1),
          .output_rows = carver.take<int>(limits.max_outputs),
          .second_segment_positions = carver.take<int>(limits.max_runs),
          .short_runs = carver.take<RunPlan>(limits.max_runs),
          .long_runs = carver.take<RunPlan>(max_long_runs(limits)),
          .draft_sampling = carver.take<SampleSettings>(limits.max_runs),
          .adapter_scales = carver.take<float>(static_cast<size_t>(limits.max_runs) * limits.num_adapters),
          .chunks = carver.take<DeltaChunk>(max_delta_chunks(limits)),
          .rows = carver.take<RowPlan>(limits.max_rows),
          .ring_rows = carver.take<RingRow>(has_rings(limits) ? limits.max_rows : 0),
          .spill_copies = carver.take<SpillCopy>(max_spilled_pages(limits)),
          .paged = carve_attention_lists(limits, {limits.attention, limits.draft_attention}, carver),
          .ring = carve_attention_lists(limits, {limits.ring_attention, limits.draft_ring_attention}, carver),
          .pages = carver.take<int32_t>(max_pages(limits))};
}

void write_step_plan(const StepLayout& layout, const StepLimits& limits, int num_multiprocessors, Target target,
                     const StepPlan& plan) {
  check_limits(layout, limits);
  StepCounts& counts = *plan.counts;
  counts = {.num_outputs = static_cast<int>(layout.output_rows.size())};
  std::ranges::copy(layout.output_rows, plan.output_rows);
  std::ranges::copy(layout.pages, plan.pages);
  for (size_t i = 0; layout.is_drafting && i < layout.runs.size(); ++i) {
    plan.draft_sampling[i] = i < layout.draft_sampling.size() ? layout.draft_sampling[i] : SampleSettings{};
  }
  for (size_t i = 0; i < layout.adapter_scales.size(); ++i) {
    const int slot = layout.runs.at(i / limits.num_adapters).slot;
    plan.adapter_scales[slot * limits.num_adapters + i % limits.num_adapters] = layout.adapter_scales[i];
  }

  for (const Run& run : layout.runs) {
    const RunPlan planned{counts.num_rows,   run.num_rows,   run.first_position,     run.slot,
                          counts.num_chunks, run.num_drafts, run.num_accepted_drafts};
    plan.second_segment_positions[run.slot] = run.second_segment_position;
    if (is_short(run)) {
      plan.short_runs[counts.num_short_runs++] = planned;
    } else {
      for (int token = 0; token < run.num_rows; token += kDeltaChunkRows) {
        plan.chunks[counts.num_chunks++] = {counts.num_long_runs, token};
      }
      plan.long_runs[counts.num_long_runs++] = planned;
    }
    for (int position = run.first_position; position < run.first_position + run.num_rows; ++position) {
      const int page =
          has_pages(limits) && !layout.pages.empty() ? layout.pages[run.first_page + position / kPageTokens] : 0;
      plan.rows[counts.num_rows] = {layout.tokens[counts.num_rows], position, run.slot, page};
      if (has_rings(limits)) plan.ring_rows[counts.num_rows] = {run.first_position + run.num_rows - 1 - position, -1};
      counts.num_rows += 1;
    }
  }
  plan_attention(layout, limits, num_multiprocessors, target, plan);
}

}  // namespace outrider::kernels::cuda
