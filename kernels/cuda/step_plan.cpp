#include "kernels/cuda/step_plan.h"

#include <algorithm>

namespace outrider::kernels::cuda {
namespace {

int num_pages_for(int num_tokens) { return ceil_div(num_tokens, kPageTokens); }

int group_size(const std::optional<AttentionShape>& shape) {
  return shape ? shape->num_heads / shape->num_kv_heads : 1;
}

const std::optional<AttentionShape>& attention_of(const StepLayout& layout, const StepLimits& limits) {
  return layout.is_drafting ? limits.draft_attention : limits.attention;
}

bool has_pages(const StepLimits& limits) { return limits.attention || limits.draft_attention; }

// Where a short run's pages are cut. With `uniform_pages` at 0 the cuts depend on nothing but the position, which keeps
// rows independent of their companions; they start close, to spread short contexts over the card, and widen so that
// long ones have few partial results.
struct Splitter {
  int uniform_pages = 0;

  [[nodiscard]] int end_of_split(int first_page) const {
    if (uniform_pages > 0) return first_page + uniform_pages;
    return first_page + (first_page < 8 ? 1 : first_page < 32 ? 2 : first_page < 256 ? 4 : first_page < 768 ? 8 : 32);
  }

  [[nodiscard]] int count(int num_pages) const {
    int num_splits = 0;
    for (int page = 0; page < num_pages; page = end_of_split(page)) ++num_splits;
    return num_splits;
  }
};

bool is_short(const Run& run) { return run.num_rows <= kMaxShortRunRows; }

int num_pages_of(const Run& run) { return num_pages_for(run.first_position + run.num_rows); }

// Larger steps have work enough to fill the card with fewer, longer splits.
Splitter choose_splitter(const StepLayout& layout, const StepLimits& limits, int num_kv_heads,
                         int num_multiprocessors) {
  if (layout.num_rows() <= kInvariantRows) return {};
  const auto sum_short_runs = [&](auto term) {
    int64_t sum = 0;
    for (const Run& run : layout.runs) sum += is_short(run) ? term(run) : 0;
    return sum;
  };
  const int64_t num_head_pages = sum_short_runs(num_pages_of) * num_kv_heads;
  Splitter splitter{std::max(2, static_cast<int>(ceil_div(num_head_pages, 4 * num_multiprocessors)))};
  const auto partial_rows = [&](const Run& run) { return run.num_rows * splitter.count(num_pages_of(run)); };
  while (sum_short_runs(partial_rows) > max_partial_rows(limits)) splitter.uniform_pages *= 2;
  return splitter;
}

void plan_attention(const StepLayout& layout, const StepLimits& limits, int num_multiprocessors, const StepPlan& plan) {
  const std::optional<AttentionShape>& shape = attention_of(layout, limits);
  if (!shape) return;
  StepCounts& counts = *plan.counts;
  const Splitter splitter = choose_splitter(layout, limits, shape->num_kv_heads, num_multiprocessors);
  const int group = group_size(shape);
  int first_row = 0;
  int first_partial = 0;
  for (const Run& run : layout.runs) {
    const int num_queries = run.num_rows * group;
    // A drafter's rows may see their whole run.
    const auto pages_seen_by = [&](int num_tokens) {
      return num_pages_for(run.first_position + (layout.is_drafting ? run.num_rows : num_tokens));
    };
    const int num_splits = is_short(run) ? splitter.count(num_pages_of(run)) : 0;
    const int item_queries = is_short(run) ? kShortAttentionRows : kLongAttentionRows;
    for (int query = 0; query < num_queries; query += item_queries) {
      AttentionItem item{
          first_row,     run.first_position, run.num_rows, query, std::min(num_queries, query + item_queries),
          run.first_page};
      const int num_pages = pages_seen_by(ceil_div(item.end_query, group));
      if (!is_short(run)) {
        item.end_page = num_pages;
        plan.long_items[counts.num_long_items++] = item;
        continue;
      }
      item.num_splits = num_splits;
      for (item.first_partial = first_partial; item.end_page < num_pages; ++item.first_partial) {
        item.first_page = item.end_page;
        item.end_page = std::min(num_pages, splitter.end_of_split(item.first_page));
        plan.short_items[counts.num_short_items++] = item;
      }
    }
    for (int token = 0; is_short(run) && token < run.num_rows; ++token, first_partial += num_splits) {
      const int num_seen_splits = splitter.count(pages_seen_by(token + 1));
      plan.split_rows[counts.num_split_rows++] = {first_row + token, first_partial, num_seen_splits};
    }
    first_row += run.num_rows;
  }
  // The longest go first, so that the short ones fill the last round.
  std::sort(plan.long_items, plan.long_items + counts.num_long_items,
            [](const AttentionItem& a, const AttentionItem& b) { return a.end_page > b.end_page; });
}

int max_long_runs(const StepLimits& limits) {
  return std::min(limits.max_runs, limits.max_rows / (kMaxShortRunRows + 1));
}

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

int max_partial_rows(const StepLimits& limits) {
  return std::max(max_short_rows(limits), kInvariantRows * Splitter{}.count(num_pages_for(limits.max_context_tokens)));
}

int max_delta_chunks(const StepLimits& limits) { return limits.max_rows / kDeltaChunkRows + max_long_runs(limits); }

StepPlan carve_step_plan(const StepLimits& limits, Carver& carver) {
  const int group = std::max(group_size(limits.attention), group_size(limits.draft_attention));
  return {
      .counts = carver.take<StepCounts>(1),
      .output_rows = carver.take<int>(limits.max_outputs),
      .second_segment_positions = carver.take<int>(limits.max_runs),
      .short_runs = carver.take<RunPlan>(limits.max_runs),
      .long_runs = carver.take<RunPlan>(max_long_runs(limits)),
      .draft_sampling = carver.take<SampleSettings>(limits.max_runs),
      .adapter_scales = carver.take<float>(static_cast<size_t>(limits.max_runs) * limits.num_adapters),
      .split_rows = carver.take<SplitRow>(max_short_rows(limits)),
      .chunks = carver.take<DeltaChunk>(max_delta_chunks(limits)),
      .long_items = carver.take<AttentionItem>(limits.max_rows * group / kLongAttentionRows + max_long_runs(limits)),
      .rows = carver.take<RowPlan>(limits.max_rows),
      .short_items = carver.take<AttentionItem>(static_cast<size_t>(max_partial_rows(limits)) *
                                                ceil_div(group, kShortAttentionRows)),
      .pages = carver.take<int32_t>(max_pages(limits))};
}

void write_step_plan(const StepLayout& layout, const StepLimits& limits, int num_multiprocessors,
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
      counts.num_rows += 1;
    }
  }
  plan_attention(layout, limits, num_multiprocessors, plan);
}

}  // namespace outrider::kernels::cuda
