// How a warpgroup turns a chunk's dot products into the P and T of delta_prefill.cu, for one value head.
#pragma once

#include "kernels/cuda/device/delta_records.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

struct SolveShared {
  std::byte coupling[kTilePanelBytes];             // -A
  std::byte staged[kTilePanelBytes];               // P and then T, on their way to the record
  std::byte inverses[kWarpRows * kPanelRowBytes];  // of the diagonal blocks of I + A, transposed and side by side
  float diagonal[kTileRows][kWarpRows + 4];        // those blocks of -A
};

struct ChunkGates {
  float log2_decays[kTileRows];  // G
  float betas[kTileRows];
};

// A warp's own rows, in whole lines.
__device__ __forceinline__ void write_staged(Member me, const SolveShared& shared, std::byte* panel) {
  const int first = me.warp() * kWarpRows * kPanelRowBytes + me.lane() * 16;
  uint4 vectors[4];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) vectors[i] = load<uint4>(shared.staged + first + i * 32 * 16);
#pragma unroll
  for (int i = 0; i < 4; ++i) store(panel + first + i * 32 * 16, vectors[i]);
  __syncwarp();
}

// Makes A and P of the dot products. What stands on A's diagonal is never used.
__device__ __forceinline__ void apply_gates(Member me, const float (&key_dots)[32], const uint32_t (&query_dots)[4][4],
                                            const ChunkGates& gates, SolveShared& shared) {
  const float to[2] = {gates.log2_decays[me.sum_row(0)], gates.log2_decays[me.sum_row(2)]};
  const float betas[2] = {gates.betas[me.sum_row(0)], gates.betas[me.sum_row(2)]};
  float2 from;
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const int h = i / 2 % 2;
    if (h == 0) from = load<float2>(gates.log2_decays + me.sum_column(i));
    const float2 decays = {me.sum_column(i) <= me.sum_row(i) ? fast_exp2(to[h] - from.x) : 0,
                           me.sum_column(i) < me.sum_row(i) ? fast_exp2(to[h] - from.y) : 0};
    const float2 coupling = {-betas[h] * decays.x * key_dots[i], -betas[h] * decays.y * key_dots[i + 1]};
    store(shared.coupling + me.sum_offset(i), pack_halves(coupling.x, coupling.y));
    const float2 dots = unpack_halves(query_dots[i / 8][i / 2 % 4]);
    store(shared.staged + me.sum_offset(i), pack_halves(decays.x * dots.x, decays.y * dots.y));
    if (i / 8 == me.warp()) store(&shared.diagonal[me.sum_row(i)][me.sum_column(i % 8)], coupling);
  }
}

// Forward substitution in FP32: a warp for each diagonal block, and a lane for each column.
__device__ __forceinline__ void invert_diagonal(Member me, SolveShared& shared) {
  const int column = me.lane();
  float solved[2][8];
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    float sum = row == column ? 1 : 0;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const auto vector = load<float4>(&shared.diagonal[me.warp() * kWarpRows + row][first]);
      const float entries[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = first; j < first + 4; ++j) {
        if (j < row) sum = fmaf(entries[j - first], solved[j / 8][j % 8], sum);
      }
    }
    solved[row / 8][row % 8] = sum;
  }
  if (column >= kWarpRows) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) store(shared.inverses + panel_offset(column, 2 * me.warp() + i), pack_vector(solved[i]));
}

template <SumAlong kAlong = SumAlong::kRows, int kCount>
__device__ __forceinline__ void multiply_now(float (&sums)[kCount], uint32_t (&a)[1][4], SharedOperand b) {
  pin(a);
  pin(sums);
  begin_products();
  multiply<kAlong>(sums, a[0], b);
  commit_products();
  wait_products<0>();
  pin(sums);
}

// Solves X (I + A) = I for 16 columns at a time, from the right, and stages T.
__device__ __forceinline__ void solve_blocks(Member me, const ChunkGates& gates, SolveShared& shared) {
  const SharedOperand coupling(shared_address(shared.coupling));
  const SharedOperand inverses(shared_address(shared.inverses));
  float rest[32];  // the right-hand side, less what the solved columns account for
#pragma unroll
  for (int i = 0; i < 32; ++i) rest[i] = me.sum_row(i) == me.sum_column(i) ? 1 : 0;
#pragma unroll
  for (int block = 3; block >= 0; --block) {
    uint32_t operand[1][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[0][i] = pack_halves(rest[8 * block + 2 * i], rest[8 * block + 2 * i + 1]);
    float solved[8] = {};
    multiply_now(solved, operand, inverses.columns(block));
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const auto betas = load<float2>(gates.betas + me.sum_column(8 * block + i));
      store(shared.staged + me.sum_offset(8 * block + i), pack_halves(solved[i] * betas.x, solved[i + 1] * betas.y));
    }
    sums_to_operands(solved, operand);
    if (block > 0) multiply_now<SumAlong::kColumns>(rest, operand, coupling.rows(block));
  }
}

}  // namespace outrider::kernels::cuda
