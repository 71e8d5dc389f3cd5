// Buffers in shared memory that one side fills while the other reads.
#pragma once

#include "kernels/cuda/device/copies.cuh"

namespace outrider::kernels::cuda {

// A warp's arrival at a barrier can overtake its loads, and the copy engine would then too. So an arrival depends on
// this test of a sum of them. It is always true, since arithmetic's NaN has other bits, but the compiler cannot know.
__device__ __forceinline__ bool is_number(float sum) { return __float_as_uint(sum) != ~0U; }

// One side's place in a ring of buffers, each with a barrier for "filled" and one for "emptied".
struct Ring {
  uint32_t barriers;
  int size;
  int index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ uint32_t filled() const { return barriers + index * 16; }
  __device__ __forceinline__ uint32_t emptied() const { return filled() + 8; }
  __device__ __forceinline__ void wait_filled() const { barrier_wait(filled(), parity); }
  __device__ __forceinline__ void wait_emptied() const { barrier_wait(emptied(), parity ^ 1); }
  // For a warp that has finished reading the buffer. One of its lanes signals.
  __device__ __forceinline__ void release(bool signals, int count = 1) {
    __syncwarp();
    if (signals) barrier_arrive(emptied());
    advance(count);
  }
  __device__ __forceinline__ void advance(int count = 1) {
    index += count;
    if (index >= size) {
      index -= size;
      parity ^= 1;
    }
  }
};

}  // namespace outrider::kernels::cuda
