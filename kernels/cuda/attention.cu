// Paged attention in three kernels: prepare queries and cache the new keys and values; flash attention; and for short
// runs, whose pages are split among blocks, merging the partial results. Where it suits, the decode kernel does the
// work of the first two.
//
// Each tile of a page is one bulk copy. Heads are padded with zeros to 64, 128, 256 or 512 values.
#include <algorithm>
#include <bit>
#include <string>

#include "kernels/cuda/attention_plan.h"
#include "kernels/cuda/chain.h"
#include "kernels/cuda/device/attention_decode.cuh"
#include "kernels/cuda/device/attention_heads.cuh"
#include "kernels/cuda/device/attention_merge.cuh"
#include "kernels/cuda/device/flash.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/ring.h"

namespace outrider::kernels::cuda {
namespace {

static_assert(kPageTokens == kTileRows);

constexpr int kMaxHeadSize = 2 * kMaxTileColumns;
constexpr int kWarps = 8;  // of all but the flash kernel
constexpr int kSpillBlockBytes = 16384;
constexpr int kFewQueries = 16;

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
  __shared__ __align__(16) float2 turns[kTiles * kMaxTileColumns / 2];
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
  if (threadIdx.x < rope.num_pairs) turns[threadIdx.x] = turn_of(rope, planned.position, rope.frequencies[threadIdx.x]);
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

void launch_merge(StepContext& step, AttentionParams params) {
  // Unused shared memory keeps one row's few blocks on multiprocessors of their own.
  constexpr int kSpacingBytes = 200 * 1024;
  const bool is_spaced = step.sizes.num_rows == 1 && step.queue->target().is_hopper;
  params.max_merge_bits = step.sizes.num_rows > kInvariantRows ? 1 : 3;
  const int num_threads = params.op.shape.num_heads * params.page.padded_head / 4 << params.max_merge_bits;
  const dim3 blocks(step.sizes.num_split_rows, ceil_div(num_threads, kMergeThreads));
  step.queue->launch("attention merge", merge_kernel, {blocks, kMergeThreads, is_spaced ? kSpacingBytes : 0}, params);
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
    launch_merge(step, params);
  }
}

template <int kHead, int kQueries>
void launch_decode_kernel(StepContext& step, const AttentionParams& params) {
  const AttentionShape& shape = params.op.shape;
  const int num_blocks = std::max(1, step.queue->num_multiprocessors() / shape.num_kv_heads);
  const dim3 blocks(shape.num_kv_heads, std::min(num_blocks, max_partial_rows(step.limits, shape)));
  step.queue->launch("attention decode", decode_kernel<kHead, kQueries>,
                     {blocks, kDecodeThreads + 32, sizeof(DecodeShared<kHead, kQueries>)}, params);
}

template <int kHead>
void launch_decode(StepContext& step, const AttentionParams& params) {
  const AttentionOp& op = params.op;
  if (op.window == 0) {
    step.chain->prefetch_for_attention({.pages = op.pages,
                                        .page_table = step.plan.pages,
                                        .item = params.lists.short_items,
                                        .tiles_per_page = 2 * op.shape.num_kv_heads,
                                        .tile_bytes = params.page.key_tile_bytes,
                                        .tiles_per_block = step.tuning.prefetched_tiles,
                                        .norms = {op.query_norm, op.key_norm},
                                        .head_size = op.shape.head_size});
  }
  // With few queries, there is room for more tiles.
  const int num_rows = step.sizes.num_rows;
  if (num_rows <= DecodeShared<kHead, kFewQueries>::kRows && num_rows * params.group <= kFewQueries) {
    launch_decode_kernel<kHead, kFewQueries>(step, params);
  } else {
    launch_decode_kernel<kHead, kShortAttentionRows>(step, params);
  }
  launch_merge(step, params);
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
          .group = shape.num_heads / shape.num_kv_heads,
          .inverse_group = static_cast<float>(shape.num_kv_heads) / static_cast<float>(shape.num_heads),
          .pair_bits = static_cast<int>(std::bit_width(std::max(op.rope.num_pairs, 1) - 1U)),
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
  if (attends && uses_decode_kernel(step.sizes.num_rows, op.shape, step.queue->target())) {
    return (padded_head == 64    ? launch_decode<64>
            : padded_head == 128 ? launch_decode<128>
                                 : launch_decode<256>)(step, params);
  }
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
