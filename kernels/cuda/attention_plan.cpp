#include "kernels/cuda/attention_plan.h"

#include <algorithm>

#include "kernels/cache_types.h"
#include "kernels/ring.h"

namespace outrider::kernels::cuda {
namespace {

// A row's window is cut into about this many splits at most.
constexpr int kMaxRingSplits = 64;
// The decode kernel's splits are made for a card of at most this many.
constexpr int kMaxMultiprocessors = 144;

int group_size(const AttentionShape& shape) { return shape.num_heads / shape.num_kv_heads; }

// A short run's window may start and end in the same page of the ring.
int max_window_pages(const AttentionShape& shape) { return ring_pages(shape) + 1; }

int first_page_seen(const AttentionShape& shape, int position) {
  return window_start(shape.ring_window, position) / kPageTokens;
}

// Where a short run's pages are cut. Unless `follows_run`, the cuts depend on nothing but the position, which keeps
// rows independent of their companions. With `uniform_pages` at 0 they start close, to spread short contexts over the
// card, and widen so that long ones have few partial results.
//
// With `num_dealt`, pages are not cut but dealt to that many splits in turn, which is even for any length of context.
struct Splitter {
  int uniform_pages = 0;
  bool follows_run = false;
  int num_dealt = 0;
  int item_queries = kShortAttentionRows;

  [[nodiscard]] int end_of_split(int first_page) const {
    if (uniform_pages > 0) return first_page + uniform_pages - (follows_run ? 0 : first_page % uniform_pages);
    return first_page + (first_page < 8 ? 1 : first_page < 32 ? 2 : first_page < 256 ? 4 : first_page < 768 ? 8 : 32);
  }

  [[nodiscard]] int count(int first_page, int end_page) const {
    if (num_dealt > 0) return std::min(num_dealt, end_page - first_page);
    int num_splits = 0;
    for (int page = first_page; page < end_page; page = end_of_split(page)) ++num_splits;
    return num_splits;
  }
};

// One full window should be one round of blocks.
Splitter ring_splitter(const AttentionShape& shape, int num_blocks) {
  const int num_pages = max_window_pages(shape);
  const int balanced = ceil_div(num_pages * shape.num_kv_heads, num_blocks);
  return {std::max(std::min(balanced, 4), ceil_div(num_pages, kMaxRingSplits))};
}

int num_dealt_splits(const AttentionShape& shape, int num_multiprocessors) {
  return std::max(1, std::min(num_multiprocessors, kMaxMultiprocessors) / shape.num_kv_heads);
}

// One sequence fills one round of the decode kernel's blocks. While some would be idle, items have fewer queries.
Splitter decode_splitter(const StepLayout& layout, const AttentionShape& shape, int num_multiprocessors) {
  Splitter splitter = shape.ring_window > 0 ? ring_splitter(shape, num_multiprocessors)
                                            : Splitter{.num_dealt = num_dealt_splits(shape, num_multiprocessors)};
  const auto count_tasks = [&](int item_queries) {
    int num_items = 0;
    for (const Run& run : layout.runs) {
      num_items +=
          ceil_div(run.num_rows * group_size(shape), item_queries) *
          splitter.count(first_page_seen(shape, run.first_position), num_pages_for(run.first_position + run.num_rows));
    }
    return num_items * shape.num_kv_heads;
  };
  // The lists have room for an item a row.
  while (splitter.item_queries / 2 >= std::max(8, group_size(shape)) &&
         count_tasks(splitter.item_queries / 2) <= num_multiprocessors) {
    splitter.item_queries /= 2;
  }
  return splitter;
}

// Larger steps have work enough to fill the card with fewer, longer splits.
Splitter choose_splitter(const StepLayout& layout, const StepLimits& limits, const AttentionShape& shape,
                         int num_multiprocessors, Target target) {
  if (uses_decode_kernel(layout.num_rows(), shape, target)) return decode_splitter(layout, shape, num_multiprocessors);
  if (layout.num_rows() <= kInvariantRows) {
    return shape.ring_window > 0 ? ring_splitter(shape, 2 * num_multiprocessors) : Splitter{};
  }
  const auto sum_short_runs = [&](auto term) {
    int64_t sum = 0;
    for (const Run& run : layout.runs) {
      if (!is_short(run)) continue;
      sum += term(run, first_page_seen(shape, run.first_position), num_pages_for(run.first_position + run.num_rows));
    }
    return sum;
  };
  const int64_t num_head_pages =
      shape.num_kv_heads * sum_short_runs([](const Run&, int first, int end) { return end - first; });
  Splitter splitter{std::max(2, static_cast<int>(ceil_div(num_head_pages, 4 * num_multiprocessors))), true};
  const auto partial_rows = [&](const Run& run, int first, int end) {
    return run.num_rows * splitter.count(first, end);
  };
  while (sum_short_runs(partial_rows) > max_partial_rows(limits, shape)) splitter.uniform_pages *= 2;
  return splitter;
}

// Writes one shape's lists, run by run.
class ListWriter {
 public:
  ListWriter(const AttentionShape& shape, bool is_drafting, const Splitter& splitter, const StepPlan& plan)
      : shape_(shape),
        may_see_whole_run_(is_drafting || shape.is_bidirectional),
        splitter_(splitter),
        plan_(plan),
        lists_(shape.ring_window > 0 ? plan.ring : plan.paged),
        counts_(shape.ring_window > 0 ? plan.counts->ring_items : plan.counts->paged_items) {}

  void add(const Run& run) {
    const AttentionItem item{.first_row = first_row_,
                             .first_position = run.first_position,
                             .num_rows = run.num_rows,
                             .page_table = shape_.ring_window > 0 ? run.slot : run.first_page,
                             .page_step = std::max(splitter_.num_dealt, 1)};
    if (is_short(run)) {
      add_short(run, item);
    } else {
      add_long(run, item);
    }
    first_row_ += run.num_rows;
  }

  // The longest go first, so that the short ones fill the last round.
  void finish() const {
    std::sort(lists_.long_items, lists_.long_items + counts_.num_long_items,
              [](const AttentionItem& a, const AttentionItem& b) {
                return a.end_page - a.first_page > b.end_page - b.first_page;
              });
    plan_.counts->num_split_rows = num_split_rows_;
  }

 private:
  [[nodiscard]] int end_page_seen_by(const Run& run, int num_queries) const {
    return num_pages_for(run.first_position +
                         (may_see_whole_run_ ? run.num_rows : ceil_div(num_queries, group_size(shape_))));
  }

  void add_long(const Run& run, AttentionItem item) {
    if (shape_.ring_window > 0) add_spill(run, item);
    for (const int num_queries = run.num_rows * group_size(shape_); item.end_query < num_queries;) {
      item.first_query = item.end_query;
      item.end_query = std::min(num_queries, item.first_query + kLongAttentionRows);
      item.first_page = first_page_seen(shape_, run.first_position + item.first_query / group_size(shape_));
      item.end_page = end_page_seen_by(run, item.end_query);
      lists_.long_items[counts_.num_long_items++] = item;
    }
  }

  void add_spill(const Run& run, AttentionItem& item) {
    const Spill spill(shape_, run);
    item.end_spilled_page = spill.end_page;
    item.spill_offset = num_spilled_pages_ - spill.first_page;
    num_spilled_pages_ += spill.end_page - spill.first_page;
    for (int page = spill.first_page; page < spill.end_old_page; ++page) {
      plan_.spill_copies[plan_.counts->num_spill_copies++] = {run.slot, page, page + item.spill_offset};
    }
    for (int token = 0; token < run.num_rows; ++token) {
      const int page = (run.first_position + token) / kPageTokens;
      if (page < spill.end_page) plan_.ring_rows[first_row_ + token].spilled_page = page + item.spill_offset;
    }
  }

  void add_splits(AttentionItem item, int first_page, int end_page) {
    const bool deals = splitter_.num_dealt > 0;
    const int num_splits = splitter_.count(first_page, end_page);
    item.first_page = first_page;
    for (int split = 0; split < num_splits; ++split) {
      item.first_partial = first_partial_ + split;
      item.end_page = deals ? end_page : std::min(end_page, splitter_.end_of_split(item.first_page));
      const int last_page = item.first_page + (item.end_page - 1 - item.first_page) / item.page_step * item.page_step;
      item.has_new_rows = static_cast<int>(last_page >= item.first_position / kPageTokens);
      lists_.short_items[counts_.num_short_items++] = item;
      item.first_page = deals ? item.first_page + 1 : item.end_page;
    }
  }

  void add_short(const Run& run, AttentionItem item) {
    const int group = group_size(shape_);
    const int first_page = first_page_seen(shape_, run.first_position);
    item.num_splits = splitter_.count(first_page, num_pages_for(run.first_position + run.num_rows));
    while (item.end_query < run.num_rows * group) {
      item.first_query = item.end_query;
      item.end_query = std::min(run.num_rows * group, item.first_query + splitter_.item_queries);
      add_splits(item, first_page, end_page_seen_by(run, item.end_query));
    }
    // A row merges only the splits that it sees, since their order must not depend on where its run starts.
    for (int token = 0; token < run.num_rows; ++token, first_partial_ += item.num_splits) {
      const int first_split = splitter_.count(first_page, first_page_seen(shape_, run.first_position + token) + 1) - 1;
      const int end_split = splitter_.count(first_page, end_page_seen_by(run, (token + 1) * group));
      lists_.split_rows[num_split_rows_++] = {first_row_ + token, first_partial_ + first_split,
                                              end_split - first_split};
    }
  }

  const AttentionShape& shape_;
  bool may_see_whole_run_;
  Splitter splitter_;
  const StepPlan& plan_;
  const AttentionLists& lists_;
  ItemCounts& counts_;
  int first_row_ = 0;
  int first_partial_ = 0;
  int num_split_rows_ = 0;
  int num_spilled_pages_ = 0;
};

}  // namespace

bool uses_decode_kernel(int num_rows, const AttentionShape& shape, Target target) {
  return num_rows <= kInvariantRows && target.is_hopper && shape.head_size <= 256 &&
         !is_quantized_cache(shape.key_type) && !is_quantized_cache(shape.value_type);
}

int max_partial_rows(const StepLimits& limits, const AttentionShape& shape) {
  const int num_pages = num_pages_for(limits.max_context_tokens);
  const Splitter dealer{.num_dealt = num_dealt_splits(shape, kMaxMultiprocessors)};
  const int max_splits = shape.ring_window > 0 ? std::min(max_window_pages(shape), kMaxRingSplits + 1)
                                               : std::max(Splitter{}.count(0, num_pages), dealer.count(0, num_pages));
  return std::max(max_short_rows(limits), kInvariantRows * max_splits);
}

AttentionLists carve_attention_lists(const StepLimits& limits,
                                     std::initializer_list<std::optional<AttentionShape>> shapes, Carver& carver) {
  int num_split_rows = 0;
  int num_long_items = 0;
  int num_short_items = 0;
  for (const std::optional<AttentionShape>& shape : shapes) {
    if (!shape) continue;
    const int group = group_size(*shape);
    num_split_rows = max_short_rows(limits);
    num_long_items = std::max(num_long_items, limits.max_rows * group / kLongAttentionRows + max_long_runs(limits));
    num_short_items =
        std::max(num_short_items, max_partial_rows(limits, *shape) * ceil_div(group, kShortAttentionRows));
  }
  return {carver.take<SplitRow>(num_split_rows), carver.take<AttentionItem>(num_long_items),
          carver.take<AttentionItem>(num_short_items)};
}

void plan_attention(const StepLayout& layout, const StepLimits& limits, int num_multiprocessors, Target target,
                    const StepPlan& plan) {
  for (const std::optional<AttentionShape>& shape :
       {layout.is_drafting ? limits.draft_attention : limits.attention,
        layout.is_drafting ? limits.draft_ring_attention : limits.ring_attention}) {
    if (!shape) continue;
    ListWriter writer(*shape, layout.is_drafting, choose_splitter(layout, limits, *shape, num_multiprocessors, target),
                      plan);
    for (const Run& run : layout.runs) writer.add(run);
    writer.finish();
  }
}

}  // namespace outrider::kernels::cuda
