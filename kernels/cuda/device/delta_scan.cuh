// The second kernel of delta_prefill.cu: a warpgroup for each run and half of a head's values.
//
// Everything is transposed, a row for each value, so that S and U are operands in registers and a warp needs no other.
#pragma once

#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/delta_records.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

struct alignas(1024) Stage {
  KeyRecord key;
  ValueRecord value;
};

constexpr int kStages = target().is_hopper ? 3 : 1;
// Other cards have room for one stage's tiles, 64 KiB, and read its decays from global memory.
constexpr int kValueTilesBytes = offsetof(ValueRecord, decays_from_start);

struct ScanShared {
  Stage stages[kStages];
  uint64_t barriers[kStages];
};

inline int scan_shared_bytes(Target running) {
  return running.is_hopper ? sizeof(ScanShared) : sizeof(KeyRecord) + kValueTilesBytes;
}

// sums[value][token] *= factors[token].
__device__ __forceinline__ void scale_tokens(float (&sums)[32], const float* factors) {
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const auto pair = load<float2>(factors + i / 4 * 8 + threadIdx.x % 4 * 2);
    sums[i] *= pair.x;
    sums[i + 1] *= pair.y;
  }
}

// Advances the state by one chunk, and leaves O in place of V. The warp's 16 values start at `first_vector`.
// Only the decays are read from `record`.
__device__ __forceinline__ void scan_chunk(Stage& stage, const ValueRecord& record, DeltaMatrix& matrix,
                                           int first_vector) {
  const SharedOperand keys(shared_address(stage.key.keys));
  const SharedOperand queries(shared_address(stage.key.queries));
  const SharedOperand solver(shared_address(stage.value.solver));
  const SharedOperand scores(shared_address(stage.value.scores));
  // The lane's row of the four 8 x 8 blocks that make 16 tokens of the warp's 16 values.
  const int lane = threadIdx.x % 32;
  const uint32_t value_row =
      shared_address(stage.value.values) + tile_offset(lane / 16 * 8 + lane % 8, first_vector + lane / 8 % 2);

  uint32_t state[8][4];
  sums_to_operands(matrix, state);
  float updates[32] = {};
  float outputs[32] = {};
  pin(state);
  pin(updates);
  pin(outputs);
  begin_products();
#pragma unroll
  for (int step = 0; step < 8; ++step) multiply(updates, state[step], keys.columns(step));
#pragma unroll
  for (int step = 0; step < 8; ++step) multiply(outputs, state[step], queries.columns(step));
  commit_products();
  uint32_t operands[4][4];
#pragma unroll
  for (int step = 0; step < 4; ++step) load_transposed(operands[step], value_row + step * 16 * kPanelRowBytes);
  wait_products<0>();
  pin(updates);
  pin(outputs);

  scale_tokens(updates, record.decays_from_start);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 value = unpack_halves(operands[i / 4][i % 4]);
    operands[i / 4][i % 4] = pack_halves(value.x - updates[2 * i], value.y - updates[2 * i + 1]);
  }
  pin(operands);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply(updates, operands[step], solver.columns(step), step > 0);
  commit_products();
  scale_tokens(outputs, record.decays_from_start);
  const float whole_decay = record.decays_from_start[kTileRows - 1];
#pragma unroll
  for (float& entry : matrix) entry *= whole_decay;
  wait_products<0>();
  pin(updates);

  uint32_t decayed[4][4];
  sums_to_operands(updates, operands);
  scale_tokens(updates, record.decays_to_end);
  sums_to_operands(updates, decayed);
  pin(operands);
  pin(decayed);
  pin(outputs);
  pin(matrix);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply(outputs, operands[step], scores.columns(step));
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply<SumAlong::kColumns>(matrix, decayed[step], keys.rows(step));
  commit_products();
  wait_products<0>();
  pin(outputs);
  pin(matrix);

  sums_to_operands(outputs, operands);
#pragma unroll
  for (int step = 0; step < 4; ++step) store_transposed(value_row + step * 16 * kPanelRowBytes, operands[step]);
}

// Shifts the run's last inputs into the convolution's history, now that the first kernel has read it.
__device__ __forceinline__ void store_history(const DeltaHead& head, int num_tokens, int thread) {
  if (thread >= kConvHistory * kHeadChannels / 8) return;
  const int index = thread / (kHeadChannels / 8);
  const int own = thread % (kHeadChannels / 8) * 8;
  store(head.history(index, own), head.clamped_conv_input(num_tokens - kConvHistory + index, own));
}

static __global__ void __launch_bounds__(kWarpgroupThreads)
    scan_kernel(const __grid_constant__ DeltaPrefillParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte delta_shared[];
  auto& shared = *reinterpret_cast<ScanShared*>(delta_shared);
  let_next_kernel_start();
  const RunPlan run = p.plan.long_runs[blockIdx.y];
  const int head_index = blockIdx.x / 2;
  const int thread = blockIdx.x % 2 * kWarpgroupThreads + threadIdx.x;  // of the head's
  const DeltaHead head(p.op, run, head_index);
  const int num_chunks = ceil_div(run.num_rows, kTileRows);
  const auto load_chunk = [&](int chunk) {
    if (!target().is_hopper || chunk >= num_chunks) return;
    Stage& stage = shared.stages[chunk % kStages];
    const uint32_t barrier = shared_address(&shared.barriers[chunk % kStages]);
    barrier_expect(barrier, sizeof(KeyRecord) + sizeof(ValueRecord));
    bulk_copy(shared_address(&stage.key), &p.key_record(run.first_chunk + chunk, head_index), sizeof(KeyRecord),
              barrier, cache_policy(/*read_once=*/false));
    bulk_copy(shared_address(&stage.value), &p.value_record(run.first_chunk + chunk, head_index), sizeof(ValueRecord),
              barrier, cache_policy(/*read_once=*/false));
  };

  if (target().is_hopper && threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.barriers[threadIdx.x]), 1);
    fence_async_shared();
  }
  DeltaMatrix matrix;
  head.load_matrix(matrix, thread);
  __syncthreads();
  wait_for_inputs(stamp);
  if (threadIdx.x < kStages) load_chunk(threadIdx.x);
  store_history(head, run.num_rows, thread);

  for (int chunk = 0; chunk < num_chunks; ++chunk) {
    Stage& stage = shared.stages[chunk % kStages];
    const ValueRecord& record = p.value_record(run.first_chunk + chunk, head_index);
    if constexpr (target().is_hopper) {
      barrier_wait(shared_address(&shared.barriers[chunk % kStages]), chunk / kStages % 2);
    } else {
      __syncthreads();  // all have taken the previous chunk's outputs
      copy_together<kWarpgroupThreads, 8>(shared_address(&stage.key),
                                          &p.key_record(run.first_chunk + chunk, head_index), sizeof(KeyRecord),
                                          threadIdx.x);
      copy_together<kWarpgroupThreads, 8>(shared_address(&stage.value), &record, kValueTilesBytes, threadIdx.x);
      wait_for_copies();
      __syncthreads();
    }
    scan_chunk(stage, target().is_hopper ? stage.value : record, matrix, thread / 32 * 2);
    fence_async_shared();
    __syncthreads();
    if (threadIdx.x == 0 && chunk > 0) load_chunk(chunk - 1 + kStages);  // all have left the previous chunk's stage

    const int vector = blockIdx.x % 2 * 8 + threadIdx.x % 8;
#pragma unroll
    for (int row = threadIdx.x / 8, i = 0; i < 4; ++i, row += 16) {
      const auto outputs = load<uint4>(stage.value.values + tile_offset(row, vector));
      if (chunk * kTileRows + row < run.num_rows) store(head.output(chunk * kTileRows + row) + vector * 8, outputs);
    }
  }
  head.store_matrix(matrix, thread);
}

}  // namespace outrider::kernels::cuda
