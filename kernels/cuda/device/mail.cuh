// How a kernel's blocks pass values to one another with no barrier: a reader asks again until the values are there.
//
// A mailbox starts as zeros, and holds each value's complement. All ones is a NaN that no arithmetic gives, so a value
// that has arrived is never zero.
#pragma once

#include "kernels/cuda/device/math.cuh"

namespace outrider::kernels::cuda {

__device__ __forceinline__ void post(__half* mail, __half value) {
  const uint16_t bits = ~__half_as_ushort(value);
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(mail), "h"(bits) : "memory");
}

// A float, or two halves.
__device__ __forceinline__ void post(void* mail, uint32_t bits) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(mail), "r"(~bits) : "memory");
}

__device__ __forceinline__ void post(uint4* mail, float4 values) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(mail), "r"(~__float_as_uint(values.x)),
               "r"(~__float_as_uint(values.y)), "r"(~__float_as_uint(values.z)), "r"(~__float_as_uint(values.w))
               : "memory");
}

__device__ __forceinline__ uint32_t peek_word(const void* mail) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(mail) : "memory");
  return word;
}

// It does not branch, so that several are under way at once.
__device__ __forceinline__ void peek_vector_if(bool wanted, uint4& v, const void* mail) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(mail), "r"(int{wanted})
               : "memory");
}

template <typename Value>
__device__ __forceinline__ bool has_arrived(uint4 v) {
  if constexpr (sizeof(Value) == 4) return min(min(v.x, v.y), min(v.z, v.w)) != 0;
  const uint32_t least = __vminu2(__vminu2(v.x, v.y), __vminu2(v.z, v.w));
  return (least & 0xFFFFU) != 0 && least >> 16 != 0;
}

// Waits for kCount vectors together. Vector i comes from address(i) if bit i of `wanted` is set, and is otherwise zero.
template <typename Value, int kCount, typename Address>
__device__ __forceinline__ void receive(uint4 (&vectors)[kCount], uint32_t wanted, Address address) {
#pragma unroll
  for (uint4& v : vectors) v = {~0U, ~0U, ~0U, ~0U};
  for (Patience patience; wanted != 0; patience.spend()) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) peek_vector_if((wanted >> i & 1) != 0, vectors[i], address(i));
    wanted = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) wanted |= has_arrived<Value>(vectors[i]) ? 0 : 1U << i;
  }
#pragma unroll
  for (uint4& v : vectors) v = {~v.x, ~v.y, ~v.z, ~v.w};
}

}  // namespace outrider::kernels::cuda
