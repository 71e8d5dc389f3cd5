// One chunk of the scan in delta_prefill.cu: the recurrence, and the gated norm of its outputs.
//
// The recurrence is transposed, a row for each value, so that S and U are operands in registers and a warp needs no
// other.
#pragma once

#include "kernels/cuda/device/delta_records.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

struct alignas(1024) Stage {
  KeyRecord key;
  ValueRecord value;
};

// The factors of the two tokens that sums i and i + 1 belong to.
__device__ __forceinline__ float2 token_pair(const float* factors, int i) {
  return load<float2>(factors + i / 4 * 8 + threadIdx.x % 4 * 2);
}

// sums[value][token] *= factors[token].
__device__ __forceinline__ void scale_tokens(float (&sums)[32], const float* factors) {
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const float2 pair = token_pair(factors, i);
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

  uint32_t operands[4][4];
#pragma unroll
  for (int step = 0; step < 4; ++step) load_transposed(operands[step], value_row + step * 16 * kPanelRowBytes);
  uint32_t state[8][4];
  sums_to_operands(matrix, state);
  float updates[32] = {};
  float outputs[32] = {};
  pin(state);
  pin(updates);
  pin(outputs);
  begin_products();
#pragma unroll
  for (int step = 0; step < 8; ++step) multiply(updates, state[step], keys.columns(step), step > 0);
  commit_products();
#pragma unroll
  for (int step = 0; step < 8; ++step) multiply(outputs, state[step], queries.columns(step), step > 0);
  commit_products();
  wait_products<1>();
  pin(updates);

#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float2 value = unpack_halves(operands[i / 4][i % 4]);
    const float2 decays = token_pair(record.decays_from_start, 2 * i);
    operands[i / 4][i % 4] =
        pack_halves(fmaf(-decays.x, updates[2 * i], value.x), fmaf(-decays.y, updates[2 * i + 1], value.y));
  }
  pin(operands);
  wait_products<0>();
  pin(outputs);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply(updates, operands[step], solver.columns(step), step > 0);
  commit_products();
  scale_tokens(outputs, record.decays_from_start);
  const float whole_decay = record.decays_from_start[kTileRows - 1];
#pragma unroll
  for (float& entry : matrix) entry *= whole_decay;
  pin(outputs);
  pin(matrix);
  wait_products<0>();
  pin(updates);

  sums_to_operands(updates, operands);
  pin(operands);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply(outputs, operands[step], scores.columns(step));
  commit_products();
  uint32_t decayed[4][4];
  scale_tokens(updates, record.decays_to_end);
  sums_to_operands(updates, decayed);
  pin(decayed);
  begin_products();
#pragma unroll
  for (int step = 0; step < 4; ++step) multiply<SumAlong::kColumns>(matrix, decayed[step], keys.rows(step));
  commit_products();
  wait_products<1>();
  pin(outputs);

  sums_to_operands(outputs, operands);
#pragma unroll
  for (int step = 0; step < 4; ++step) store_transposed(value_row + step * 16 * kPanelRowBytes, operands[step]);
  wait_products<0>();
  pin(matrix);
}

// By kDeltaThreads threads, 16 for each token. A thread takes its tokens of a chunk in batches.
class GatedNorm {
 public:
  static constexpr int kBatchRows = 2;
  static constexpr int kBatchTokens = kBatchRows * kDeltaThreads / 16;
  static constexpr int kBatches = kTileRows / kBatchTokens;

  __device__ __forceinline__ GatedNorm(const DeltaNetOp& op, const DeltaHead& head, int num_tokens)
      : head_(head), num_tokens_(num_tokens), epsilon_(op.epsilon) {
#pragma unroll
    for (int c = 0; c < 8; ++c) weights_[c] = op.norm_weight[vector() * 8 + c];
  }

  // Where z is for the thread's row number i of the batch that starts at `first_token`.
  __device__ __forceinline__ const __half* gate_source(int first_token, int i) const {
    return head_.z(min(first_token + row(i), num_tokens_ - 1)) + vector() * 8;
  }

  // `tile` is the whole chunk's.
  __device__ __forceinline__ void apply(const std::byte* tile, const uint4 (&gates)[kBatchRows],
                                        int first_token) const {
    const std::byte* own = tile + first_token % kTileRows * kPanelRowBytes + tile_offset(row(0), vector());
    float values[kBatchRows][8];
    float scales[kBatchRows];
#pragma unroll
    for (int i = 0; i < kBatchRows; ++i) {
      unpack_vector(load<uint4>(own + i * (kBatchTokens / kBatchRows) * kPanelRowBytes), values[i]);
      // The query's scale is applied only here, to keep small outputs clear of FP16's subnormals.
      const float mean_square = lanes_sum<16>(sum_of_squares(values[i])) * (kQueryScale * kQueryScale / kDeltaHead);
      scales[i] = rsqrtf(mean_square + epsilon_) * kQueryScale;
    }
#pragma unroll
    for (int i = 0; i < kBatchRows; ++i) {
      const int token = first_token + row(i);
      float z[8];
      unpack_vector(gates[i], z);
#pragma unroll
      for (int c = 0; c < 8; ++c) values[i][c] = values[i][c] * weights_[c] * silu(z[c]) * scales[i];
      store_if(token < num_tokens_, head_.output(token) + vector() * 8, pack_vector(values[i]));
    }
  }

 private:
  __device__ __forceinline__ static int vector() { return threadIdx.x % 16; }
  __device__ __forceinline__ static int row(int i) {
    return threadIdx.x % kDeltaThreads / 16 + i * (kBatchTokens / kBatchRows);
  }

  // A branch would keep the compiler from interleaving the rows.
  __device__ __forceinline__ static void store_if(bool wanted, void* address, uint4 v) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"l"(address),
        "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int{wanted}));
  }

  const DeltaHead& head_;
  int num_tokens_;
  float epsilon_;
  float weights_[8];
};

}  // namespace outrider::kernels::cuda
