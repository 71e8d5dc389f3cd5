// The two halves of a low-rank term: A reduces a batch's inputs to ranks, and B expands those onto the base's results.
// Sums have one order whatever the batch holds, and an adapter that no item of a batch uses is not read.
#pragma once

#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/adapter_batches.cuh"
#include "kernels/cuda/device/warp_products.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kReduceWarps = 16;
inline constexpr int kReduceThreads = kReduceWarps * 32;
inline constexpr int kReduceColumns = 32;  // that a warp takes at a time, eight for each lane of a quad
inline constexpr int kLookUpThreads = kBatchItems * kGroupRanks;
inline constexpr int kExpandThreads = 128;
inline constexpr int kExpandOutputs = 2 * kExpandThreads;

// With lane = 4 g + t: sums += items g and g + 8 times ranks 2 t and 2 t + 1, over a quad's columns. The tensor cores
// do not mind which column a term comes from while both operands agree, so every lane loads whole vectors.
__device__ __forceinline__ void multiply_vectors(float (&sums)[4], uint4 upper, uint4 lower, uint4 weights) {
  if constexpr (target().is_volta()) {
    const int lane = threadIdx.x % 32;
    const auto from_lane = [](uint4 v, int source, float(&values)[8]) {
      unpack_vector({__shfl_sync(kAllLanes, v.x, source), __shfl_sync(kAllLanes, v.y, source),
                     __shfl_sync(kAllLanes, v.z, source), __shfl_sync(kAllLanes, v.w, source)},
                    values);
    };
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
      float x[2][8];
      float w[2][8];
      from_lane(upper, lane / 4 * 4 + t, x[0]);
      from_lane(lower, lane / 4 * 4 + t, x[1]);
      from_lane(weights, lane % 4 * 8 + t, w[0]);
      from_lane(weights, lane % 4 * 8 + 4 + t, w[1]);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[i / 8] = fmaf(x[i / 16][i % 8], w[i / 8 % 2][i % 8], sums[i / 8]);
    }
  } else {
    warp_multiply(sums, {upper.x, lower.x, upper.y, lower.y}, weights.x, weights.y);
    warp_multiply(sums, {upper.z, lower.z, upper.w, lower.w}, weights.z, weights.w);
  }
}

// A block has group blockIdx.x of part blockIdx.z, and its warps share out the columns.
__global__ void __launch_bounds__(kReduceThreads)
    reduce_kernel(const __grid_constant__ AdapterParams p, uint64_t* stamp) {
  __shared__ float4 warp_sums[kReduceWarps][32];
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const AdapterBatch batch(p);
  const AdaptedPart& part = p.matrices[batch.matrix].parts[blockIdx.z];
  if (batch.num_items <= 0 || blockIdx.x >= part.num_groups) return;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const RankGroup group = part.groups[blockIdx.x];
  const AdapterItem items[2] = {batch.item(p, lane / 4), batch.item(p, lane / 4 + 8)};
  const float scales[2] = {items[0].scale(group), items[1].scale(group)};
  if (!__any_sync(kAllLanes, scales[0] != 0 || scales[1] != 0)) return;

  constexpr int kInFlight = 4;
  constexpr int kRoundColumns = kReduceWarps * kReduceColumns;
  const int width = p.matrices[batch.matrix].num_inputs;
  const __half* sources[3] = {p.input + static_cast<size_t>(items[0].input_row) * p.input_stride,
                              p.input + static_cast<size_t>(items[1].input_row) * p.input_stride,
                              batch.rank_row(part.a, part, blockIdx.x * kGroupRanks + lane / 4, width)};
  float sums[4] = {};
  for (int first = warp * kReduceColumns; first < width; first += kInFlight * kRoundColumns) {
    uint4 vectors[kInFlight][3];
#pragma unroll
    for (int i = 0; i < kInFlight * 3; ++i) {
      const int column = first + i / 3 * kRoundColumns + lane % 4 * 8;
      const bool is_needed = column < width && (i % 3 == 2 || scales[i % 3 % 2] != 0);
      vectors[i / 3][i % 3] = is_needed ? load<uint4>(sources[i % 3] + column) : uint4{};
    }
#pragma unroll
    for (const auto& three : vectors) multiply_vectors(sums, three[0], three[1], three[2]);
  }
  warp_sums[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (warp != 0) return;

  float2 totals[2] = {};
#pragma unroll
  for (const auto& lanes : warp_sums) {
    totals[0] = {totals[0].x + lanes[lane].x, totals[0].y + lanes[lane].y};
    totals[1] = {totals[1].x + lanes[lane].z, totals[1].y + lanes[lane].w};
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (scales[i] == 0) continue;
    float* ranks = p.ranks + static_cast<size_t>(items[i].index) * p.rank_stride + part.first_rank;
    store(ranks + blockIdx.x * kGroupRanks + lane % 4 * 2, float2{scales[i] * totals[i].x, scales[i] * totals[i].y});
  }
}

// In place of that for an embedding: the token's column of A.
__global__ void __launch_bounds__(kLookUpThreads)
    look_up_kernel(const __grid_constant__ AdapterParams p, uint64_t* stamp) {
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const AdapterBatch batch(p);
  const AdaptedPart& part = p.matrices[0].parts[0];
  const AdapterItem item = batch.item(p, threadIdx.x / kGroupRanks);
  const float scale = item.scale(part.groups[blockIdx.x]);
  if (scale == 0) return;
  const int rank = blockIdx.x * kGroupRanks + threadIdx.x % kGroupRanks;
  const TokenId token = resolve_token(p.plan.rows[item.input_row], p.slot_tokens);
  p.ranks[static_cast<size_t>(item.index) * p.rank_stride + rank] =
      scale * __half2float(batch.rank_row(part.a, part, rank, p.matrices[0].num_inputs)[token]);
}

// A thread's two neighbouring outputs of one part, for each of the batch's items. All lanes of a warp work together,
// and lane l knows item l % 16.
class OutputPairs {
 public:
  __device__ __forceinline__ OutputPairs(const AdapterParams& p, const AdapterBatch& batch, const AdaptedPart& part)
      : p_(p), batch_(batch), part_(part), item_(batch.item(p, threadIdx.x % kBatchItems)) {}

  __device__ __forceinline__ static int first_output() { return blockIdx.x * kExpandOutputs + 2 * threadIdx.x; }

  // Calls visit(value, item, output) for each that exists.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kBatchItems; ++i) {
      const int index = __shfl_sync(kAllLanes, item_.index, i);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (index >= 0 && first_output() + j < part_.num_outputs) visit(2 * i + j, index, first_output() + j);
      }
    }
  }

  __device__ __forceinline__ void add_terms() {
    const int output = min(first_output(), padded_width(part_.num_outputs) - 2);
    for (int group = 0; group < part_.num_groups; ++group) {
      const bool is_used = item_.scale(part_.groups[group]) != 0;
      if (!__any_sync(kAllLanes, is_used)) continue;
      // The lower half of the warp holds the group's first four ranks, and the upper half the others.
      const int rank = part_.first_rank + group * kGroupRanks + threadIdx.x % 32 / kBatchItems * 4;
      const float4 held =
          is_used ? load<float4>(p_.ranks + static_cast<size_t>(item_.index) * p_.rank_stride + rank) : float4{};
      float2 weights[kGroupRanks];
#pragma unroll
      for (int r = 0; r < kGroupRanks; ++r) {
        const __half* row = batch_.rank_row(part_.b, part_, group * kGroupRanks + r, part_.num_outputs);
        weights[r] = unpack_halves(load<uint32_t>(row + output));
      }
      add_group({held.x, held.y, held.z, held.w}, weights);
    }
  }

  float values[2 * kBatchItems] = {};

 private:
  __device__ __forceinline__ void add_group(const float (&held)[4], const float2 (&weights)[kGroupRanks]) {
#pragma unroll
    for (int i = 0; i < kBatchItems; ++i) {
      if (i >= batch_.num_items) break;
#pragma unroll
      for (int r = 0; r < kGroupRanks; ++r) {
        const float reduced = __shfl_sync(kAllLanes, held[r % 4], i + r / 4 * kBatchItems);
        values[2 * i] = fmaf(reduced, weights[r].x, values[2 * i]);
        values[2 * i + 1] = fmaf(reduced, weights[r].y, values[2 * i + 1]);
      }
    }
  }

  const AdapterParams& p_;
  const AdapterBatch& batch_;
  const AdaptedPart& part_;
  AdapterItem item_;
};

// output += the terms of part blockIdx.z.
template <typename Value>
__global__ void __launch_bounds__(kExpandThreads)
    expand_kernel(const __grid_constant__ AdapterParams p, uint64_t* stamp) {
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const AdapterBatch batch(p);
  const AdaptedPart& part = p.matrices[batch.matrix].parts[blockIdx.z];
  if (batch.num_items <= 0 || part.num_groups == 0 || blockIdx.x * kExpandOutputs >= part.num_outputs) return;
  const auto at = [&](size_t item, int output) {
    return static_cast<Value*>(p.output) + item * p.output_stride + part.first_column + output;
  };
  OutputPairs pairs(p, batch, part);
  pairs.for_each([&](int i, int item, int output) { pairs.values[i] = static_cast<float>(*at(item, output)); });
  pairs.add_terms();
  pairs.for_each([&](int i, int item, int output) {
    if constexpr (std::is_same_v<Value, float>) {
      *at(item, output) = pairs.values[i];
    } else {
      *at(item, output) = to_half(pairs.values[i]);
    }
  });
}

// output = activation(gate + its terms, up + its terms).
__global__ void __launch_bounds__(kExpandThreads)
    expand_gated_kernel(const __grid_constant__ AdapterParams p, uint64_t* stamp) {
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const AdapterBatch batch(p);
  const AdaptedMatrix& matrix = p.matrices[batch.matrix];
  const int num_outputs = matrix.parts[0].num_outputs;
  if (batch.num_items <= 0 || blockIdx.x * kExpandOutputs >= num_outputs) return;
  const auto sum_up = [&](OutputPairs& pairs, int side) {
    pairs.for_each([&](int i, size_t item, int output) {
      pairs.values[i] =
          p.unmixed[item * p.unmixed_stride + matrix.parts[side].first_column + output * matrix.column_step];
    });
    pairs.add_terms();
  };
  OutputPairs gates(p, batch, matrix.parts[0]);
  OutputPairs ups(p, batch, matrix.parts[1]);
  sum_up(gates, 0);
  sum_up(ups, 1);
  gates.for_each([&](int i, size_t item, int output) {
    // Where the plain product takes two passes, it keeps the gate in FP16 between them.
    const float gate = matrix.column_step == 1 ? __half2float(to_half(gates.values[i])) : gates.values[i];
    static_cast<__half*>(p.output)[item * p.output_stride + output] =
        to_half(Gating(matrix.activation)(gate, ups.values[i]));
  });
}

}  // namespace outrider::kernels::cuda
