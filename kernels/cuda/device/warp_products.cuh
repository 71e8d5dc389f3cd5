// Tensor-core products of one warp: its 16 rows of what warpgroup.cuh describes, in the same registers.
#pragma once

#include "kernels/cuda/device/tiles.cuh"

namespace outrider::kernels::cuda {

// sums[16][8] += A[16][16] * B[16][8], from sm_75 on.
__device__ __forceinline__ void warp_multiply(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (target().capability >= 80) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
  }
}

// On Volta, four groups of 8 lanes each multiply 8 rows by 8 columns over 4 terms. The groups are given the quarters
// of a 16 x 16 block whose sums are those of the usual layout, only in other lanes: lane l holds those of g = 4 l2 +
// 2 l4 + l0 and t = 2 l3 + l1, where li is bit i of l. Step s sums the four terms that lanes with t = s hold of A.
class VoltaOperand {
 public:
  __device__ __forceinline__ explicit VoltaOperand(const uint32_t (&a)[4]) {
    // A lane supplies row g + 8 * l1. In each exchange, two neighbouring sources offer their two different rows.
    const int first_source = 4 * (4 * bit(2) + 2 * bit(4) + bit(0));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = i / 2;
      const int j = i % 2;
      const uint32_t even = __shfl_sync(kAllLanes, bit(0) ? a[2 * j + 1] : a[2 * j], first_source + 2 * pair + bit(1));
      const uint32_t odd =
          __shfl_sync(kAllLanes, bit(0) ? a[2 * j] : a[2 * j + 1], first_source + 2 * pair + 1 - bit(1));
      terms_[2 * pair][j] = bit(1) ? odd : even;
      terms_[2 * pair + 1][j] = bit(1) ? even : odd;
    }
  }

  // sums[16][16] += this * the columns of B from 16 * block on.
  template <SumAlong kAlong>
  __device__ __forceinline__ void multiply(float* sums, SharedOperand b, int block) const {
    uint32_t words[8];
    if constexpr (kAlong == SumAlong::kRows) {
      const int row = 16 * block + 8 * bit(4) + 4 * bit(3) + threadIdx.x % 4;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[j]), "=r"(words[2 + j]), "=r"(words[4 + j]), "=r"(words[6 + j])
                     : "r"(b.address(row, j))
                     : "memory");
      }
    } else {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                     : "=r"(words[2 * step]), "=r"(words[2 * step + 1])
                     : "r"(b.address(2 * step + bit(0) + 8 * bit(1), 2 * block + bit(4)) + 8 * bit(3))
                     : "memory");
      }
    }
#define OUTRIDER_VOLTA_MULTIPLY(LAYOUT)                                                                          \
  asm("mma.sync.aligned.m8n8k4.row." LAYOUT                                                                      \
      ".f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"               \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]), "+f"(sums[4]), "+f"(sums[5]), "+f"(sums[6]), \
        "+f"(sums[7])                                                                                            \
      : "r"(terms_[step][0]), "r"(terms_[step][1]), "r"(words[2 * step]), "r"(words[2 * step + 1]))
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if constexpr (kAlong == SumAlong::kRows) {
        OUTRIDER_VOLTA_MULTIPLY("col");
      } else {
        OUTRIDER_VOLTA_MULTIPLY("row");
      }
    }
#undef OUTRIDER_VOLTA_MULTIPLY
  }

  // Brings a sum to the lane that holds it in the usual layout.
  __device__ __forceinline__ static float settled(float sum) {
    return __shfl_sync(kAllLanes, sum, bit(2) + 2 * bit(0) + 4 * bit(4) + 8 * bit(1) + 16 * bit(3));
  }

 private:
  __device__ __forceinline__ static int bit(int index) { return threadIdx.x >> index & 1; }

  uint32_t terms_[4][2];
};

// sums[16][2 * kCount] += A * B, left in whichever lanes the tensor cores have them until they are settled.
template <SumAlong kAlong = SumAlong::kRows, int kCount>
__device__ __forceinline__ void accumulate(float (&sums)[kCount], const uint32_t (&a)[4], SharedOperand b) {
  if constexpr (target().is_volta()) {
    const VoltaOperand operand(a);
#pragma unroll
    for (int block = 0; block < kCount / 8; ++block) operand.multiply<kAlong>(sums + 8 * block, b, block);
  } else {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int block = 0; block < kCount / 8; ++block) {
      uint32_t words[4];
      if constexpr (kAlong == SumAlong::kRows) {
        load_blocks(words, b.address(16 * block + lane / 16 * 8 + lane % 8, lane / 8 % 2));
      } else {
        load_transposed(words, b.address(lane % 16, 2 * block + lane / 16));
      }
      warp_multiply(sums + 8 * block, a, words[0], words[1]);
      warp_multiply(sums + 8 * block + 4, a, words[2], words[3]);
    }
  }
}

template <int kCount>
__device__ __forceinline__ void settle(float (&sums)[kCount]) {
  if constexpr (target().is_volta()) {
#pragma unroll
    for (float& sum : sums) sum = VoltaOperand::settled(sum);
  }
}

// As accumulate, for sums that are settled before and after.
template <SumAlong kAlong, int kCount>
__device__ __forceinline__ void accumulate_settled(float (&sums)[kCount], const uint32_t (&a)[4], SharedOperand b) {
  if constexpr (target().is_volta()) {
    const VoltaOperand operand(a);
#pragma unroll
    for (int block = 0; block < kCount / 8; ++block) {
      float product[8] = {};
      operand.multiply<kAlong>(product, b, block);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[8 * block + i] += VoltaOperand::settled(product[i]);
    }
  } else {
    accumulate<kAlong>(sums, a, b);
  }
}

}  // namespace outrider::kernels::cuda
