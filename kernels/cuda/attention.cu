// Paged attention in three kernels: prepare queries and cache the new keys and values; flash attention; and for short
// runs, whose pages are split among blocks, merging the partial results.
//
// Each tile of a page is one bulk copy. Heads are padded with zeros to 64, 128, 256 or 512 values.
#include <algorithm>
#include <bit>
#include <string>

#include "kernels/cuda/attention_plan.h"
#include "kernels/cuda/device/attention_heads.cuh"
#include "kernels/cuda/device/flash.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/ring.h"

namespace outrider::kernels::cuda {
namespace {

static_assert(kPageTokens == kTileRows);

constexpr int kMaxHeadSize = 2 * kMaxTileColumns;
constexpr int kWarps = 8;  // of all but the flash kernel
constexpr int kSpillBlockBytes = 16384;

PageLayout lay_out_page(const AttentionShape& shape) {
  if (shape.head_size > kMaxHeadSize) {
    throw BackendError("CUDA runs attention heads of up to 512 values, not " + std::to_string(shape.head_size));
  }
  check_cache_types(shape);
  const int padded_head = std::max(kPanelColumns, static_cast<int>(std::bit_ceil<unsigned>(shape.head_size)));
  const int tile_columns = std::min(padded_head, kMaxTileColumns);
  const int key_tile_bytes = cached_tile_bytes(shape.key_type, tile_columns);
  const int value_tile_bytes = cached_tile_bytes(shape.value_type, tile_columns);
  const int num_tiles = padded_head / tile_columns;
  const int kv_head_bytes = num_tiles * (key_tile_bytes + value_tile_bytes);
  return {.padded_head = padded_head,
          .tile_columns = tile_columns,
          .key_tile_bytes = key_tile_bytes,
          .value_tile_bytes = value_tile_bytes,
          .values_offset = num_tiles * key_tile_bytes,
          .kv_head_bytes = kv_head_bytes,
          .page_bytes = shape.num_kv_heads * kv_head_bytes};
}

AttentionScratch carve(const StepLimits& limits, const AttentionShape& shape, Carver& carver) {
  const size_t num_heads = shape.num_heads;
  const size_t row_values = num_heads * lay_out_page(shape).padded_head;
  const int num_partial_rows = max_partial_rows(limits, shape);
  return {carver.take<__half>(limits.max_rows * row_values), carver.take<float>(num_partial_rows * row_values),
          carver.take<float2>(num_partial_rows * num_heads)};
}

__global__ void __launch_bounds__(kWarps * 32) spill_kernel(const AttentionParams p, uint64_t* stamp) {
  let_next_kernel_start();
  const SpillCopy copy = p.plan.spill_copies[blockIdx.x];
  const std::byte* source = p.ring_page(copy.slot, copy.page);
  std::byte* destination = p.spilled_page(copy.spilled_page);
  const int first = blockIdx.y * kSpillBlockBytes;
  const int end = min(first + kSpillBlockBytes, p.page.page_bytes);
  wait_for_inputs(stamp);
  for (int offset = first + threadIdx.x * 16; offset < end; offset += kWarps * 32 * 16) {
    store(destination + offset, load<uint4>(source + offset));
  }
}

// The pages that a row's keys and values go to. Either may be null.
struct RowPages {
  std::byte* cached;
  std::byte* spilled;
};

__device__ __forceinline__ RowPages pages_of_row(const AttentionParams& p, int row, const RowPlan& planned) {
  if (p.num_ring_pages == 0) return {p.pool_item(planned.page), nullptr};
  const RingRow ring = p.plan.ring_rows[row];
  const bool is_kept = ring.num_later_rows < p.num_ring_pages * kPageTokens;
  const bool is_spilled = ring.spilled_page >= 0 && p.op.input.data != nullptr;
  return {is_kept ? p.ring_page(planned.slot, planned.position / kPageTokens) : nullptr,
          is_spilled ? p.spilled_page(ring.spilled_page) : nullptr};
}

// A warp takes one head of one row at a time.
template <int kTiles>
__global__ void __launch_bounds__(kWarps * 32)
    prepare_kernel(const __grid_constant__ AttentionParams p, uint64_t* stamp) {
  __shared__ float2 turns[kTiles * kMaxTileColumns / 2];
  __shared__ __align__(16) float unturned[kWarps][kTiles * kMaxTileColumns];
  let_next_kernel_start();
  const AttentionShape& shape = p.op.shape;
  const Rope& rope = p.op.rope;
  const int row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const bool is_live = row < p.plan.counts->num_rows;
  const RowPlan planned = is_live ? p.plan.rows[row] : RowPlan{};
  const RowPages pages = is_live ? pages_of_row(p, row, planned) : RowPages{};
  if (threadIdx.x < rope.num_pairs) {
    float sine;
    float cosine;
    sincosf(static_cast<float>(planned.position) * rope.frequencies[threadIdx.x], &sine, &cosine);
    turns[threadIdx.x] = {cosine * rope.magnitude, sine * rope.magnitude};
  }
  const float* prefetched = warp == 0 ? p.op.query_norm : warp == 1 ? p.op.key_norm : nullptr;
  if (prefetched != nullptr)
    prefetch_together(reinterpret_cast<const std::byte*>(prefetched), 4 * shape.head_size, lane);
  __syncthreads();
  wait_for_inputs(stamp);
  if (!is_live) return;

  for (int index = p.first_prepared_head() + blockIdx.y * kWarps + warp; index < p.end_prepared_head();
       index += gridDim.y * kWarps) {
    const bool is_query = index < shape.num_heads;
    const bool is_value = index >= shape.num_heads + shape.num_kv_heads;
    const float* norm = is_query ? p.op.query_norm : is_value ? nullptr : p.op.key_norm;
    WarpHead<kTiles> head(p.input(row, index), p.op, is_value ? p.op.norms_values : norm != nullptr, norm);
    if (!is_value) head.rotate(rope, turns, unturned[warp]);
    if (!is_value && p.num_mixed_values > 1) head.mix(p.num_mixed_values);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const bool writes = head.column(tile) < p.page.padded_head;
      if (is_query) {
        __half* query = p.scratch.queries + (static_cast<size_t>(row) * shape.num_heads + index) * p.page.padded_head;
        if (writes) store(query + head.column(tile), pack_vector(head.values[tile]));
        continue;
      }
      const CachedVector vector(is_value ? shape.value_type : shape.key_type, head.values[tile]);
      const int offset =
          p.page.offset_of(index - shape.num_heads - (is_value ? shape.num_kv_heads : 0), is_value, tile);
      const int token = planned.position % kPageTokens;
      if (writes && pages.cached != nullptr) vector.write(pages.cached + offset, p.page.tile_columns, token, lane);
      if (writes && pages.spilled != nullptr) vector.write(pages.spilled + offset, p.page.tile_columns, token, lane);
    }
  }
}

// A block merges 64 values of one head of one row. Its 16 groups of 16 threads take the splits in turn.
__global__ void __launch_bounds__(kWarps * 32) merge_kernel(const AttentionParams p, uint64_t* stamp) {
  constexpr int kGroups = kWarps * 2;
  __shared__ __align__(16) float group_outputs[kGroups][kPanelColumns];
  __shared__ float2 group_sums[kGroups];
  let_next_kernel_start();
  const bool is_live = blockIdx.x < p.plan.counts->num_split_rows;
  const SplitRow split = is_live ? p.lists.split_rows[blockIdx.x] : SplitRow{};
  const int head = blockIdx.y / (p.page.padded_head / kPanelColumns);
  const float sink = p.op.sinks != nullptr ? p.op.sinks[head] * kLog2E : -INFINITY;
  wait_for_inputs(stamp);
  if (!is_live) return;
  const int first_column = blockIdx.y % (p.page.padded_head / kPanelColumns) * kPanelColumns;
  const int group = threadIdx.x / 16;
  const int column = first_column + threadIdx.x;
  const bool writes = threadIdx.x < kPanelColumns && column < p.op.shape.head_size;
  const __half gate = writes && p.op.shape.gated ? p.gate(split.row, head)[column] : __half{};

  float4 output{};
  float highest = kNoScore;
  float sum = 0;
#pragma unroll 4
  for (int i = group; i < split.num_splits; i += kGroups) {
    const size_t partial = (split.first_partial + i) * p.op.shape.num_heads + head;
    const float2 stats = p.scratch.partial_sums[partial];
    const auto part =
        load<float4>(p.scratch.partials + partial * p.page.padded_head + first_column + threadIdx.x % 16 * 4);
    const float best = fmaxf(highest, stats.x);
    const float kept = fast_exp2(highest - best);
    const float added = fast_exp2(stats.x - best);
    output = {fmaf(part.x, added, output.x * kept), fmaf(part.y, added, output.y * kept),
              fmaf(part.z, added, output.z * kept), fmaf(part.w, added, output.w * kept)};
    sum = fmaf(stats.y, added, sum * kept);
    highest = best;
  }
  store(&group_outputs[group][threadIdx.x % 16 * 4], output);
  if (threadIdx.x % 16 == 0) group_sums[group] = {highest, sum};
  __syncthreads();
  if (!writes) return;

#pragma unroll
  for (const float2 stats : group_sums) highest = fmaxf(highest, stats.x);
  highest = fmaxf(highest, sink);
  float value = 0;
  sum = fast_exp2(sink - highest);
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const float weight = fast_exp2(group_sums[i].x - highest);
    value = fmaf(group_outputs[i][threadIdx.x], weight, value);
    sum = fmaf(group_sums[i].y, weight, sum);
  }
  p.output(split.row, head)[column] = to_half(value / sum * (p.op.shape.gated ? sigmoid(__half2float(gate)) : 1));
}

template <int kHead>
void launch_flash(StepContext& step, AttentionParams params) {
  const AttentionShape& shape = params.op.shape;
  const int num_long_items = (shape.ring_window > 0 ? step.sizes.ring_items : step.sizes.paged_items).num_long_items;
  if (num_long_items > 0) {
    const FlashGeometry geometry{kHead, false, step.queue->target()};
    params.slots = geometry.slots(shape.key_type, shape.value_type);
    const dim3 blocks(num_long_items * shape.num_kv_heads * geometry.head_tiles(), geometry.blocks_per_item());
    step.queue->launch("attention prefill", flash_kernel<kHead, false>,
                       {blocks, geometry.num_threads(), params.slots.shared_bytes}, params);
  }
  if (step.sizes.num_split_rows > 0) {
    const FlashGeometry geometry{kHead, true, step.queue->target()};
    params.slots = geometry.slots(shape.key_type, shape.value_type);
    const unsigned num_blocks = 2 / geometry.head_tiles() * step.queue->num_multiprocessors();
    step.queue->launch("attention decode", flash_kernel<kHead, true>,
                       {num_blocks, geometry.num_threads(), params.slots.shared_bytes}, params);
    const dim3 blocks(step.sizes.num_split_rows, shape.num_heads * (kHead / kPanelColumns));
    step.queue->launch("attention merge", merge_kernel, {blocks, kWarps * 32}, params);
  }
}

AttentionParams make_params(const StepContext& step, AttentionOp op) {
  const AttentionShape& shape = op.shape;
  const bool is_ring = shape.ring_window > 0;
  if (is_ring && (op.window == 0 || op.window > shape.ring_window)) op.window = shape.ring_window;
  op.sees_whole_run = op.sees_whole_run || shape.is_bidirectional;
  Carver carver(step.scratch);
  return {.op = op,
          .plan = step.plan,
          .lists = is_ring ? step.plan.ring : step.plan.paged,
          .counts = is_ring ? &step.plan.counts->ring_items : &step.plan.counts->paged_items,
          .scratch = carve(step.limits, shape, carver),
          .spilled_pages = step.spilled_pages,
          .num_ring_pages = is_ring ? ring_pages(shape) : 0,
          .num_mixed_values = num_mixed_values(shape),
          .page = lay_out_page(shape)};
}

}  // namespace

size_t attention_page_bytes(const AttentionShape& shape) { return lay_out_page(shape).page_bytes; }

size_t spilled_pages_bytes(const StepLimits& limits) {
  return limits.ring_attention ? max_spilled_pages(limits) * attention_page_bytes(*limits.ring_attention) : 0;
}

size_t attention_scratch_bytes(const StepLimits& limits) {
  size_t num_bytes = 0;
  for (const std::optional<AttentionShape>& shape :
       {limits.attention, limits.ring_attention, limits.draft_attention, limits.draft_ring_attention}) {
    Carver carver;
    if (shape) carve(limits, *shape, carver);
    num_bytes = std::max(num_bytes, carver.used_bytes());
  }
  return num_bytes;
}

void launch_attention(StepContext& step, const AttentionOp& op) {
  const AttentionParams params = make_params(step, op);
  const int padded_head = params.page.padded_head;
  const bool attends = op.input.data != nullptr;
  if (op.shape.ring_window > 0 && attends && !op.reads_only && step.sizes.num_spill_copies > 0) {
    const dim3 blocks(step.sizes.num_spill_copies, ceil_div(params.page.page_bytes, kSpillBlockBytes));
    step.queue->launch("attention spill", spill_kernel, {blocks, kWarps * 32}, params);
  }
  // Many rows fill the card by themselves, and then one block a row computes each angle once.
  const bool has_many_rows = step.sizes.num_rows >= 4 * step.queue->num_multiprocessors();
  const int num_heads = params.end_prepared_head() - params.first_prepared_head();
  const dim3 blocks(step.sizes.num_rows, has_many_rows ? 1 : ceil_div(num_heads, kWarps));
  step.queue->launch("attention prepare", padded_head > kMaxTileColumns ? prepare_kernel<2> : prepare_kernel<1>,
                     {blocks, kWarps * 32}, params);
  if (!attends) return;
  (padded_head == 64    ? launch_flash<64>
   : padded_head == 128 ? launch_flash<128>
   : padded_head == 256 ? launch_flash<256>
                        : launch_flash<512>)(step, params);
}

}  // namespace outrider::kernels::cuda
