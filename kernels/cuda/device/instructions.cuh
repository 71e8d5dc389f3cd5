// Single instructions, with stand-ins for the architectures that lack them. Copies and products have files of their
// own.
#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/target.h"

namespace outrider::kernels::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint32_t load_shared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ __forceinline__ void store_shared(uint32_t address, uint4 vector) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(vector.x), "r"(vector.y), "r"(vector.z),
               "r"(vector.w)
               : "memory");
}

// For a value that is the same in all lanes: tells the compiler so, which frees ordinary registers and instructions.
template <typename T>
__device__ __forceinline__ T uniform(T value) {
  return static_cast<T>(__shfl_sync(kAllLanes, static_cast<int>(value), 0));
}

// __syncthreads for a block's first threads. Each count has a barrier of its own.
template <int kThreads>
__device__ __forceinline__ void sync_first_threads() {
  static_assert(kThreads % 128 == 0);
  asm volatile("bar.sync %0, %1;" ::"n"(kThreads / 128), "n"(kThreads) : "memory");
}

// ---- Dependent launch ----
//
// A kernel starts while earlier ones still run. Before wait_for_inputs it may read only what no kernel of this step
// writes (weights, the step's plan, state from earlier steps), and it may write nothing global. Pointers to a
// predecessor's output must not be __restrict__, or their loads may move above the wait.

__device__ __forceinline__ void let_next_kernel_start() {
  if constexpr (target().overlaps_launches()) asm volatile("griddepcontrol.launch_dependents;");
}

inline constexpr int kStampWords = 2;  // a start and an end

__device__ __forceinline__ uint64_t now_in_nanoseconds() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

// `stamp` is the kernel's second argument: null, or where the profiler wants the time at which its inputs were ready.
__device__ __forceinline__ void stamp_start(uint64_t* stamp) {
  if (stamp != nullptr && (threadIdx.x | blockIdx.x | blockIdx.y) == 0) *stamp = now_in_nanoseconds();
}

__device__ __forceinline__ void wait_for_inputs(uint64_t* stamp) {
  if constexpr (target().overlaps_launches()) asm volatile("griddepcontrol.wait;" ::: "memory");
  stamp_start(stamp);
}

// In a kernel's outermost scope, it tells the profiler when the last block's first thread ended.
class EndStamp {
 public:
  __device__ __forceinline__ explicit EndStamp(uint64_t* stamp) : stamp_(stamp) {}
  __device__ __forceinline__ ~EndStamp() {
    if (stamp_ == nullptr || threadIdx.x != 0) return;
    atomicMax(reinterpret_cast<unsigned long long*>(stamp_ + 1), now_in_nanoseconds());
  }

 private:
  uint64_t* stamp_;
};

// ---- Registers ----

template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Two values as FP16, the first in the low half. Values out of range become the largest finite one.
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  if constexpr (target().capability >= 80) {
    uint32_t packed;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
  } else {
    const auto bits_of = [](float value) -> uint32_t {
      constexpr float kLargest = 65504;
      return __half_as_ushort(__float2half_rn(fabsf(value) > kLargest ? copysignf(kLargest, value) : value));
    };
    return bits_of(high) << 16 | bits_of(low);
  }
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
__device__ __forceinline__ uint32_t warp_min(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }
#else
__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}
__device__ __forceinline__ uint32_t warp_min(uint32_t value) { return ~warp_max(~value); }
#endif

// ---- Global memory ----

// Adds without waiting for the old values. No two threads of a kernel add to one place, so the order is fixed.
__device__ __forceinline__ void add_pair(float* destination, float first, float second) {
  if constexpr (target().capability >= 90) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(destination), "f"(first), "f"(second) : "memory");
  } else {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(destination), "f"(first) : "memory");
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(destination + 1), "f"(second) : "memory");
  }
}

// Publishes earlier writes, and sees those of everyone who counted before. Wraps to 0 after `last`.
__device__ __forceinline__ uint32_t count_arrival(uint32_t* counter, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// Publishes earlier writes to whoever waits for the count.
__device__ __forceinline__ void add_to_count(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// A block can only wait in vain if another cannot start, and an error is then better than a hang. This is many seconds.
class Patience {
 public:
  __device__ __forceinline__ void spend() {
    if (++num_tries_ == 1U << 26) __trap();
  }

 private:
  uint32_t num_tries_ = 0;
};

// Sees what was published with it.
__device__ __forceinline__ uint32_t read_count(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

__device__ __forceinline__ void wait_for_count(const uint32_t* counter, uint32_t wanted) {
  for (Patience patience; read_count(counter) != wanted;) patience.spend();
}

}  // namespace outrider::kernels::cuda
