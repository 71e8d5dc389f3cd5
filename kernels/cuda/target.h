// The architecture that the running kernels were compiled for, which may be older than the card's own.
#pragma once

#include <cuda_runtime_api.h>

namespace outrider::kernels::cuda {

// Kernels are written for Hopper, and every instruction that others lack has a stand-in under device/.
struct Target {
  int capability = 0;      // 10 * major + minor
  bool is_hopper = false;  // sm_90a: products of warpgroups, and copies by the tensor memory accelerator

  [[nodiscard]] __host__ __device__ constexpr bool is_volta() const { return capability < 75; }
  // And with them, barriers in shared memory and reductions across a warp.
  [[nodiscard]] __host__ __device__ constexpr bool has_async_copies() const { return capability >= 80; }
  [[nodiscard]] __host__ __device__ constexpr bool overlaps_launches() const { return capability >= 90; }

  // What a block can count on, on every card that can run this code.
  [[nodiscard]] __host__ __device__ constexpr int sure_shared_bytes() const {
    return (is_hopper ? 227 : has_async_copies() ? 99 : is_volta() ? 96 : 64) * 1024;
  }
  // What a block gets on the card that this code is meant for.
  [[nodiscard]] __host__ __device__ constexpr int usual_shared_bytes() const {
    if (capability == 80 || capability == 87) return 163 * 1024;
    return capability >= 90 && capability < 120 ? 227 * 1024 : sure_shared_bytes();
  }
};

// For device code only. The host's pass over a kernel's source sees Hopper.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define OUTRIDER_HOPPER 1
__host__ __device__ constexpr Target target() { return {90, true}; }
#else
#define OUTRIDER_HOPPER 0
__host__ __device__ constexpr Target target() { return {__CUDA_ARCH__ / 10, false}; }
#endif

}  // namespace outrider::kernels::cuda
