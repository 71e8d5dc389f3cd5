// Small arithmetic that several kernels share. Reductions have a fixed order.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/device/instructions.cuh"

namespace outrider::kernels::cuda {

__device__ __forceinline__ __half2 as_halves(uint32_t bits) { return *reinterpret_cast<const __half2*>(&bits); }
__device__ __forceinline__ uint32_t as_bits(__half2 halves) { return *reinterpret_cast<const uint32_t*>(&halves); }
__device__ __forceinline__ float2 unpack_halves(uint32_t bits) { return __half22float2(as_halves(bits)); }
__device__ __forceinline__ __half to_half(float value) { return __low2half(as_halves(pack_halves(value, 0))); }

template <typename T>
__device__ __forceinline__ T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <typename T>
__device__ __forceinline__ void store(void* address, T value) {
  *static_cast<T*>(address) = value;
}

__device__ __forceinline__ void unpack_vector(uint4 halves, float (&values)[8]) {
  const uint32_t words[4] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_halves(words[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ __forceinline__ uint4 pack_vector(const float (&values)[8]) {
  return {pack_halves(values[0], values[1]), pack_halves(values[2], values[3]), pack_halves(values[4], values[5]),
          pack_halves(values[6], values[7])};
}

__device__ __forceinline__ float sum_of_squares(const float (&values)[8]) {
  float sum = 0;
#pragma unroll
  for (const float value : values) sum = fmaf(value, value, sum);
  return sum;
}

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

inline constexpr float kLog2E = 1.4426950408889634F;

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }

__device__ __forceinline__ float sigmoid(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + fast_exp(-x)));
  return result;
}

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

// Over each aligned group of kLanes lanes; every lane gets the result.
template <int kLanes = 32>
__device__ __forceinline__ float lanes_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int kLanes = 32>
__device__ __forceinline__ float lanes_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Every thread gets the sum. `scratch` must not be written again before the block's next barrier.
template <int kWarps>
__device__ __forceinline__ float block_sum(float value, float (&scratch)[kWarps]) {
  value = lanes_sum(value);
  if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (const float part : scratch) sum += part;
  return sum;
}

// Unsigned integers in the order of the floats. NaN counts as minus infinity, both zeros are equal, and none maps to 0.
__device__ __forceinline__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(isnan(value) ? -INFINITY : value == 0 ? 0.0F : value);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered_bits(uint32_t bits) {
  return __uint_as_float((bits >> 31) != 0 ? bits & 0x7FFFFFFFU : ~bits);
}

}  // namespace outrider::kernels::cuda
