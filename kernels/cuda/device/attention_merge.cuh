// Merges the partial results of short runs' splits, in an order that depends only on how many a row has.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kMergeThreads = 128;

// A softmax's weighted sum of some values, for four columns. `highest` and `sum` are as in AttentionScratch.
struct MergedColumns {
  float4 values{};
  float highest = kNoScore;
  float sum = 0;

  __device__ __forceinline__ void raise_to(float best) {
    const float kept = fast_exp2(highest - best);
    values = {values.x * kept, values.y * kept, values.z * kept, values.w * kept};
    sum *= kept;
    highest = best;
  }

  __device__ __forceinline__ void add(float4 part, float2 stats) {
    const float weight = fast_exp2(stats.x - highest);
    values = {fmaf(part.x, weight, values.x), fmaf(part.y, weight, values.y), fmaf(part.z, weight, values.z),
              fmaf(part.w, weight, values.w)};
    sum = fmaf(stats.y, weight, sum);
  }
};

// A thread merges four values of a row. Where the row has many splits, a few lanes take them in turn, and where it has
// few, most blocks end at once.
static __global__ void __launch_bounds__(kMergeThreads, 4)
    merge_kernel(const __grid_constant__ AttentionParams p, uint64_t* stamp) {
  constexpr int kBatch = 9;  // splits that a lane loads at once
  let_next_kernel_start();
  const AttentionShape& shape = p.op.shape;
  const int row_values = shape.num_heads * p.page.padded_head;
  const SplitRow split = p.lists.split_rows[blockIdx.x];
  const int lane_bits = min(32 - __clz((split.num_splits - 1) / kBatch), p.max_merge_bits);
  const int warp_quads = 32 >> lane_bits;
  const int lane = threadIdx.x % 32;
  const int first_split = lane >> (5 - lane_bits);
  const int quad = (blockIdx.y * blockDim.x + threadIdx.x) / 32 * warp_quads + (lane & (warp_quads - 1));
  if (blockIdx.x >= p.plan.counts->num_split_rows || quad * 4 >= row_values) {
    if ((blockIdx.x | blockIdx.y) == 0) wait_for_inputs(stamp);
    return;
  }
  const int head = quad * 4 / p.page.padded_head;
  const int column = quad * 4 % p.page.padded_head;
  const bool writes = first_split == 0 && column < shape.head_size;
  const __half* gate = p.gate(split.row, head) + column;
  __half* output = p.output(split.row, head) + column;
  const size_t partial = static_cast<size_t>(split.first_partial + first_split) * shape.num_heads + head;
  const float2* next_stats = p.scratch.partial_sums + partial;
  const auto* next_part = reinterpret_cast<const float4*>(p.scratch.partials + partial * p.page.padded_head + column);
  uint32_t stats_step = shape.num_heads << lane_bits;
  uint32_t part_step = row_values / 4 << lane_bits;
  int num_left = (split.num_splits - first_split + (1 << lane_bits) - 1) >> lane_bits;
  MergedColumns merged;
  if (p.op.sinks != nullptr && first_split == 0) merged = {{}, fmaxf(p.op.sinks[head] * kLog2E, kNoScore), 1};
  asm volatile(""
               : "+l"(gate), "+l"(output), "+l"(next_stats), "+l"(next_part), "+r"(stats_step), "+r"(part_step),
                 "+r"(num_left));  // all this comes before the wait
  wait_for_inputs(stamp);

  const uint2 logits = writes && shape.gated ? __ldcg(reinterpret_cast<const uint2*>(gate)) : uint2{};
#pragma unroll 1
  for (; num_left > 0; num_left -= kBatch) {
    float2 stats[kBatch];
    float4 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, next_stats += stats_step, next_part += part_step) {
      stats[i] = i < num_left ? __ldcg(next_stats) : float2{kNoScore, 0};
      parts[i] = i < num_left ? __ldcg(next_part) : float4{};
    }
    float best = merged.highest;
#pragma unroll
    for (const float2 stat : stats) best = fmaxf(best, stat.x);
    merged.raise_to(best);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) merged.add(parts[i], stats[i]);
  }
#pragma unroll 1
  for (int distance = 16; distance >= warp_quads; distance /= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    const float2 stats{other(merged.highest), other(merged.sum)};
    const float4 part{other(merged.values.x), other(merged.values.y), other(merged.values.z), other(merged.values.w)};
    merged.raise_to(fmaxf(merged.highest, stats.x));
    merged.add(part, stats);
  }
  const auto finish = [&](float first, float second, uint32_t gates) {
    const float2 pair = unpack_halves(gates);
    const float2 factors = shape.gated ? float2{sigmoid(pair.x), sigmoid(pair.y)} : float2{1, 1};
    return pack_halves(__fdividef(first, merged.sum) * factors.x, __fdividef(second, merged.sum) * factors.y);
  };
  if (!writes) return;
  __stcg(reinterpret_cast<uint2*>(output),
         uint2{finish(merged.values.x, merged.values.y, logits.x), finish(merged.values.z, merged.values.w, logits.y)});
}

}  // namespace outrider::kernels::cuda
