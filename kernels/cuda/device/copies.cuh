// Copies from global to shared memory that run in the background, and the barriers that wait for them. Before sm_80
// a copy is a load and a store, and a barrier is a counter.
#pragma once

#include "kernels/cuda/device/instructions.cuh"

namespace outrider::kernels::cuda {

// ---- Barriers in shared memory, named by their shared address ----

// Without the hardware's, the first word counts arrivals through two phases, and the second holds a phase's number.
__device__ __forceinline__ void barrier_init(uint32_t barrier, int num_arrivals) {
  if constexpr (target().has_async_copies()) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(num_arrivals) : "memory");
  } else {
    asm volatile("st.shared.v2.u32 [%0], {0, %1};" ::"r"(barrier), "r"(num_arrivals) : "memory");
  }
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
  if constexpr (target().has_async_copies()) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  } else {
    const uint32_t last = 2 * load_shared(barrier + 4) - 1;
    asm volatile("red.release.cta.shared.inc.u32 [%0], %1;" ::"r"(barrier), "r"(last) : "memory");
  }
}

// On Hopper: arrives, and holds the phase open until bulk copies of `num_bytes` in all have landed.
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int num_bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(num_bytes) : "memory");
}

__device__ __forceinline__ bool has_phase_ended(uint32_t barrier, uint32_t parity) {
  uint32_t result;
  if constexpr (target().has_async_copies()) {
    asm volatile(
        "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\nselp.u32 %0, 1, 0, done;\n}"
        : "=r"(result)
        : "r"(barrier), "r"(parity)
        : "memory");
    return result != 0;
  } else {
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(result) : "r"(barrier) : "memory");
    return (result >= load_shared(barrier + 4)) != (parity != 0);
  }
}

// Waits for the end of the phase with this parity. A new barrier counts as having ended an odd phase. Except on Hopper,
// whole warps wait.
__device__ __forceinline__ void barrier_wait(uint32_t barrier, uint32_t parity) {
  if constexpr (target().is_hopper) {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(barrier),
        "r"(parity)
        : "memory");
  } else {
    while (!has_phase_ended(barrier, parity)) __nanosleep(20);
    __syncwarp();
  }
}

// Orders this thread's ordinary accesses to shared memory with those of the copy engine and the tensor cores.
__device__ __forceinline__ void fence_async_shared() {
  if constexpr (target().is_hopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Hopper's copies of whole blocks ----

// Data that is read once should not push activations out of the L2 cache.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Addresses and size are multiples of 16.
__device__ __forceinline__ void bulk_copy(uint32_t destination, const void* source, int num_bytes, uint32_t barrier,
                                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(destination),
      "l"(source), "r"(num_bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Copies the box of a two-dimensional tensor map that starts at (column, row).
__device__ __forceinline__ void box_copy(uint32_t destination, const void* tensor_map, int column, int row,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          destination),
      "l"(tensor_map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// From shared memory to global. The thread that starts such a store is the one to wait for it.
__device__ __forceinline__ void bulk_store(void* destination, uint32_t source, int num_bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\ncp.async.bulk.commit_group;" ::"l"(destination),
      "r"(source), "r"(num_bytes)
      : "memory");
}

// Until their sources may be overwritten.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

__device__ __forceinline__ void bulk_prefetch(const void* source, int num_bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(num_bytes) : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const void* tensor_map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(tensor_map) : "memory");
}

// ---- Copies of 16 bytes a thread ----

// If `wanted`, writes 16 bytes: those at `source` if `present`, else zeros. It does not branch.
__device__ __forceinline__ void vector_copy_if(bool wanted, uint32_t destination, const void* source, bool present) {
  if constexpr (target().has_async_copies()) {
    asm volatile(
        "{\n.reg .pred wanted, absent;\nsetp.ne.b32 wanted, %2, 0;\nsetp.eq.b32 absent, %3, 0;\n"
        "@wanted cp.async.cg.shared.global [%0], [%1], 16, absent;\n}" ::"r"(destination),
        "l"(source), "r"(int{wanted}), "r"(int{present})
        : "memory");
  } else {
    const uint4 vector = wanted && present ? __ldcg(static_cast<const uint4*>(source)) : uint4{};
    if (wanted) store_shared(destination, vector);
  }
}

__device__ __forceinline__ void vector_copy(uint32_t destination, const void* source) {
  if constexpr (target().has_async_copies()) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
  } else {
    vector_copy_if(true, destination, source, true);
  }
}

// What bulk_copy does, by kThreads threads together. Without background copies, kBatch loads each are in flight.
template <int kThreads, int kBatch = 4>
__device__ __forceinline__ void copy_together(uint32_t destination, const void* source, int num_bytes, int thread) {
  constexpr int kRoundBytes = kThreads * 16;
  const auto* bytes = static_cast<const std::byte*>(source);
#pragma unroll 1
  for (int first = thread * 16; first < num_bytes; first += kBatch * kRoundBytes) {
    uint4 vectors[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int offset = first + i * kRoundBytes;
      if constexpr (target().has_async_copies()) {
        if (offset < num_bytes) vector_copy(destination + offset, bytes + offset);
      } else {
        vectors[i] = __ldcg(reinterpret_cast<const uint4*>(bytes + min(offset, num_bytes - 16)));
      }
    }
#pragma unroll
    for (int i = 0; !target().has_async_copies() && i < kBatch; ++i) {
      if (first + i * kRoundBytes < num_bytes) store_shared(destination + first + i * kRoundBytes, vectors[i]);
    }
  }
}

// Brings a range to the L2 cache, by a warp.
__device__ __forceinline__ void prefetch_together(const std::byte* source, int num_bytes, int lane) {
  for (int offset = lane * 128; offset < num_bytes; offset += 32 * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(source + offset));
  }
}

inline constexpr int kCopyArrivalsPerWarp = target().has_async_copies() ? 32 : 1;

// A whole warp arrives, once its vector copies have landed.
__device__ __forceinline__ void barrier_arrive_after_copies(uint32_t barrier) {
  if constexpr (target().has_async_copies()) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  } else {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
  }
}

// A thread must not exit with vector copies under way.
__device__ __forceinline__ void wait_for_copies() {
  if constexpr (target().has_async_copies()) asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace outrider::kernels::cuda
