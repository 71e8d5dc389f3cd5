// Paged attention in three kernels: prepare queries and cache the new keys and values; flash attention; and for short
// runs, whose pages are split among blocks, merging the partial results.
//
// A page holds, for each KV head, a tile of keys and then a tile of values, already in the layout that the tensor cores
// read, so each is one bulk copy. Heads are padded with zeros to 64, 128 or 256 values.
#include <algorithm>
#include <string>

#include "kernels/cuda/device/flash.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

static_assert(kPageTokens == kTileRows);

constexpr int kMaxHeadSize = 256;
constexpr int kWarps = 8;  // of the first and the last kernel
int padded_head_size(const AttentionShape& shape) {
  if (shape.head_size > kMaxHeadSize) {
    throw BackendError("CUDA runs attention heads of up to 256 values, not " + std::to_string(shape.head_size) +
                       "; use -ngl 0");
  }
  return shape.head_size <= 64 ? 64 : shape.head_size <= 128 ? 128 : 256;
}

AttentionScratch carve(const StepLimits& limits, const AttentionShape& shape, Carver& carver) {
  const size_t num_heads = shape.num_heads;
  const size_t row_values = num_heads * padded_head_size(shape);
  return {carver.take<__half>(limits.max_rows * row_values), carver.take<float>(max_partial_rows(limits) * row_values),
          carver.take<float2>(max_partial_rows(limits) * num_heads)};
}

// A warp takes one head of one row at a time, 8 values a lane.
__global__ void __launch_bounds__(kWarps * 32) prepare_kernel(const AttentionParams p, uint64_t* stamp) {
  __shared__ float2 turns[kMaxHeadSize / 2];
  __shared__ __align__(16) float unturned[kWarps][kMaxHeadSize];
  let_next_kernel_start();
  const AttentionShape& shape = p.op.shape;
  const Rope& rope = p.op.rope;
  const int row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const bool is_live = row < p.plan.counts->num_rows;
  const RowPlan planned = is_live ? p.plan.rows[row] : RowPlan{};
  if (threadIdx.x < rope.num_pairs) {
    float sine;
    float cosine;
    sincosf(static_cast<float>(planned.position) * rope.frequencies[threadIdx.x], &sine, &cosine);
    turns[threadIdx.x] = {cosine * rope.magnitude, sine * rope.magnitude};
  }
  __syncthreads();
  wait_for_inputs(stamp);
  if (!is_live) return;

  for (int head = p.first_prepared_head() + blockIdx.y * kWarps + warp; head < shape.num_heads + 2 * shape.num_kv_heads;
       head += gridDim.y * kWarps) {
    const bool is_query = head < shape.num_heads;
    const bool is_value = head >= shape.num_heads + shape.num_kv_heads;
    const bool has_values = lane * 8 < shape.head_size;
    const float* norm = is_query ? p.op.query_norm : is_value ? nullptr : p.op.key_norm;
    float weights[8] = {};
    if (norm != nullptr && has_values) {
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = norm[lane * 8 + i];
    }
    float values[8];
    unpack_vector(has_values ? load<uint4>(p.input(row, head) + lane * 8) : uint4{}, values);

    if (norm != nullptr) {
      const float scale = rsqrtf(lanes_sum(sum_of_squares(values)) / shape.head_size + p.op.epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= scale * weights[i];
    }
    if (!is_value) {
      const bool turns_any = lane * 8 < 2 * rope.num_pairs;
      __syncwarp();
      if (turns_any) {
        store(&unturned[warp][lane * 8], float4{values[0], values[1], values[2], values[3]});
        store(&unturned[warp][lane * 8 + 4], float4{values[4], values[5], values[6], values[7]});
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = lane * 8 + i;
        if (at >= 2 * rope.num_pairs) continue;
        const bool is_second = rope.adjacent_pairs ? i % 2 == 1 : at >= rope.num_pairs;
        const int distance = rope.adjacent_pairs ? 1 : rope.num_pairs;
        const float2 turn = turns[rope.adjacent_pairs ? at / 2 : is_second ? at - distance : at];
        const float partner = is_second ? unturned[warp][at - distance] : -unturned[warp][at + distance];
        values[i] = values[i] * turn.x + partner * turn.y;
      }
    }
    if (lane * 8 >= p.padded_head) continue;
    if (is_query) {
      store(p.scratch.queries + (static_cast<size_t>(row) * shape.num_heads + head) * p.padded_head + lane * 8,
            pack_vector(values));
      continue;
    }
    // A page's stale rows are later multiplied by zero weights, so a NaN here would reach other sequences.
#pragma unroll
    for (float& value : values) value = isnan(value) ? 0 : value;
    std::byte* tile = p.cache_tile(planned.page, (head - shape.num_heads) % shape.num_kv_heads, is_value);
    store(tile + tile_offset(planned.position % kPageTokens, lane), pack_vector(values));
  }
}

// A block merges 64 values of one head of one row. Its 16 groups of 16 threads take the splits in turn.
__global__ void __launch_bounds__(kWarps * 32) merge_kernel(const AttentionParams p, uint64_t* stamp) {
  constexpr int kGroups = kWarps * 2;
  __shared__ __align__(16) float group_outputs[kGroups][kPanelColumns];
  __shared__ float2 group_sums[kGroups];
  let_next_kernel_start();
  const bool is_live = blockIdx.x < p.plan.counts->num_split_rows;
  const SplitRow split = is_live ? p.plan.split_rows[blockIdx.x] : SplitRow{};
  wait_for_inputs(stamp);
  if (!is_live) return;
  const int head = blockIdx.y / (p.padded_head / kPanelColumns);
  const int first_column = blockIdx.y % (p.padded_head / kPanelColumns) * kPanelColumns;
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
    const auto part = load<float4>(p.scratch.partials + partial * p.padded_head + first_column + threadIdx.x % 16 * 4);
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
  float value = 0;
  sum = 0;
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const float weight = fast_exp2(group_sums[i].x - highest);
    value = fmaf(group_outputs[i][threadIdx.x], weight, value);
    sum = fmaf(group_sums[i].y, weight, sum);
  }
  p.output(split.row, head)[column] = to_half(value / sum * (p.op.shape.gated ? sigmoid(__half2float(gate)) : 1));
}

template <int kHead>
void launch_flash(StepContext& step, const AttentionParams& params) {
  if (step.sizes.num_long_items > 0) {
    const FlashGeometry geometry{kHead, false, step.queue->target()};
    const dim3 blocks(step.sizes.num_long_items * params.op.shape.num_kv_heads, geometry.blocks_per_item());
    step.queue->launch("attention prefill", flash_kernel<kHead, false>,
                       {blocks, geometry.num_threads(), geometry.shared_bytes()}, params);
  }
  if (step.sizes.num_split_rows > 0) {
    const FlashGeometry geometry{kHead, true, step.queue->target()};
    const unsigned num_blocks = 2 * step.queue->num_multiprocessors();
    step.queue->launch("attention decode", flash_kernel<kHead, true>,
                       {num_blocks, geometry.num_threads(), geometry.shared_bytes()}, params);
    const dim3 blocks(step.sizes.num_split_rows, params.op.shape.num_heads * (kHead / kPanelColumns));
    step.queue->launch("attention merge", merge_kernel, {blocks, kWarps * 32}, params);
  }
}

}  // namespace

size_t attention_page_bytes(const AttentionShape& shape) {
  return sizeof(__half) * 2 * shape.num_kv_heads * kPageTokens * padded_head_size(shape);
}

size_t attention_scratch_bytes(const StepLimits& limits) {
  size_t num_bytes = 0;
  for (const std::optional<AttentionShape>& shape : {limits.attention, limits.draft_attention}) {
    Carver carver;
    if (shape) carve(limits, *shape, carver);
    num_bytes = std::max(num_bytes, carver.used_bytes());
  }
  return num_bytes;
}

void launch_attention(StepContext& step, const AttentionOp& op) {
  Carver carver(step.scratch);
  const AttentionParams params{op, step.plan, carve(step.limits, op.shape, carver), padded_head_size(op.shape)};
  // Many rows fill the card by themselves, and then one block a row computes each angle once.
  const bool has_many_rows = step.sizes.num_rows >= 4 * step.queue->num_multiprocessors();
  const int num_heads = op.shape.num_heads + 2 * op.shape.num_kv_heads - params.first_prepared_head();
  const dim3 blocks(step.sizes.num_rows, has_many_rows ? 1 : ceil_div(num_heads, kWarps));
  step.queue->launch("attention prepare", prepare_kernel, {blocks, kWarps * 32}, params);
  if (op.input.data == nullptr) return;
  (params.padded_head == 64    ? launch_flash<64>
   : params.padded_head == 128 ? launch_flash<128>
                               : launch_flash<256>)(step, params);
}

}  // namespace outrider::kernels::cuda
