// The layout in shared memory that the tensor cores read, and moving blocks of it to and from registers.
#pragma once

#include "kernels/cuda/device/instructions.cuh"

namespace outrider::kernels::cuda {

// Operands lie in panels: rows of 64 halves whose 16-byte vectors are swizzled, starting at a multiple of 1,024 bytes.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;

__host__ __device__ constexpr int panel_offset(int row, int vector) {
  return row * kPanelRowBytes + ((vector ^ (row & 7)) << 4);
}

// A tile is 64 rows of any width, as panels side by side. `vector` counts 8 halves along the whole row.
inline constexpr int kTileRows = 64;
inline constexpr int kTilePanelBytes = kTileRows * kPanelRowBytes;

__host__ __device__ constexpr int tile_offset(int row, int vector) {
  return (vector >> 3) * kTilePanelBytes + panel_offset(row, vector & 7);
}

class SharedOperand {
 public:
  // `address` is a panel's or a tile's, and the same in all lanes.
  __device__ __forceinline__ explicit SharedOperand(uint32_t address)
      : low_(target().is_hopper ? uniform(address / 16 + (kTilePanelBytes / 16 << 16)) : address / 16) {}

  // The 16 columns from 16 * step on, for products that sum along a row.
  __device__ __forceinline__ SharedOperand columns(int step) const {
    return advanced((step >> 2) * kTilePanelBytes + (step & 3) * 32);
  }
  // The 16 rows from 16 * step on, for products that sum down a tile's columns.
  __device__ __forceinline__ SharedOperand rows(int step) const { return advanced(step * 16 * kPanelRowBytes); }

  __device__ __forceinline__ SharedOperand advanced(int num_bytes) const {
    SharedOperand result = *this;
    result.low_ += num_bytes / 16;
    return result;
  }

  // For a warp's own loads, on other cards than Hopper: where a row's vector is, counted from this operand's first.
  __device__ __forceinline__ uint32_t address(int row, int vector) const {
    return (low_ * 16 + (vector >> 3) * kTilePanelBytes + row * kPanelRowBytes + (vector & 7) * 16) ^ ((row & 7) << 4);
  }

  // The address and the stride between panels; then the stride between groups of 8 rows, and 128-byte swizzling.
  __device__ __forceinline__ uint64_t descriptor() const {
    uint64_t bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low_), "n"(8 * kPanelRowBytes / 16 + (1 << 30)));
    return bits;
  }

 private:
  uint32_t low_;
};

// How B lies in shared memory: a row for each of the N columns of the result, or a row for each of the 16 terms.
enum class SumAlong { kRows = 0, kColumns = 1 };

// The stand-ins below fetch, for block `index`, the address that lane 8 * index + row gave.
__device__ __forceinline__ uint32_t block_row_address(uint32_t row_address, int index, int row) {
  return __shfl_sync(kAllLanes, row_address, 8 * index + row);
}

// Four 8 x 8 blocks of halves. Lane l names row l % 8 of block l / 8, and gets pair l % 4 of each block's row l / 4.
__device__ __forceinline__ void load_blocks(uint32_t (&blocks)[4], uint32_t row_address) {
  if constexpr (target().is_volta()) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) blocks[i] = load_shared(block_row_address(row_address, i, lane / 4) + lane % 4 * 4);
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(row_address)
                 : "memory");
  }
}

// As load_blocks, with each block transposed on the way.
__device__ __forceinline__ void load_transposed(uint32_t (&blocks)[4], uint32_t row_address) {
  if constexpr (target().is_volta()) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t upper = load_shared(block_row_address(row_address, i, lane % 4 * 2) + lane / 8 * 4);
      const uint32_t lower = load_shared(block_row_address(row_address, i, lane % 4 * 2 + 1) + lane / 8 * 4);
      blocks[i] = __byte_perm(upper, lower, lane / 4 % 2 == 0 ? 0x5410 : 0x7632);
    }
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                 : "r"(row_address)
                 : "memory");
  }
}

__device__ __forceinline__ void store_transposed(uint32_t row_address, const uint32_t (&blocks)[4]) {
  if constexpr (target().capability >= 90) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
                 "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3])
                 : "memory");
  } else {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t address = block_row_address(row_address, i / 2, lane % 4 * 2 + i % 2) + lane / 4 * 2;
      const auto value = static_cast<uint16_t>(blocks[i / 2] >> (i % 2 * 16));
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
    }
  }
}

}  // namespace outrider::kernels::cuda
