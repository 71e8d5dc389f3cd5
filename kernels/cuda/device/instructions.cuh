// Every instruction newer than sm_70 that the kernels use, apart from a warpgroup's products (warpgroup.cuh).
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace outrider::kernels::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// For a value that is the same in all lanes: tells the compiler so, which frees ordinary registers and instructions.
template <typename T>
__device__ __forceinline__ T uniform(T value) {
  return static_cast<T>(__shfl_sync(kAllLanes, static_cast<int>(value), 0));
}

// ---- Dependent launch ----
//
// A kernel starts while earlier ones still run. Before wait_for_inputs it may read only what no kernel of this step
// writes (weights, the step's plan, state from earlier steps), and it may write nothing global. Pointers to a
// predecessor's output must not be __restrict__, or their loads may move above the wait.

__device__ __forceinline__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// `stamp` is the kernel's second argument: null, or where the profiler wants the time at which the wait ended.
__device__ __forceinline__ void wait_for_inputs(uint64_t* stamp) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (stamp != nullptr && (threadIdx.x | blockIdx.x | blockIdx.y) == 0) {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    *stamp = nanoseconds;
  }
}

// ---- Barriers in shared memory, named by their shared address ----

__device__ __forceinline__ void barrier_init(uint32_t barrier, int num_arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(num_arrivals) : "memory");
}

__device__ __forceinline__ void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and holds the phase open until bulk copies of `num_bytes` in all have landed.
__device__ __forceinline__ void barrier_expect(uint32_t barrier, int num_bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(num_bytes) : "memory");
}

// Waits for the end of the phase with this parity. A new barrier counts as having ended an odd phase.
__device__ __forceinline__ void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory with those of the copy engine and the tensor cores.
__device__ __forceinline__ void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Asynchronous copies from global to shared memory ----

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

__device__ __forceinline__ void prefetch_tensor_map(const void* tensor_map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(tensor_map) : "memory");
}

// Copies 16 bytes.
__device__ __forceinline__ void vector_copy(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

// If `wanted`, writes 16 bytes: those at `source` if `present`, else zeros. It does not branch.
__device__ __forceinline__ void vector_copy_if(bool wanted, uint32_t destination, const void* source, bool present) {
  asm volatile(
      "{\n.reg .pred wanted, absent;\nsetp.ne.b32 wanted, %2, 0;\nsetp.eq.b32 absent, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, absent;\n}" ::"r"(destination),
      "l"(source), "r"(int{wanted}), "r"(int{present})
      : "memory");
}

// Arrives once this thread's vector copies have landed.
__device__ __forceinline__ void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// A thread must not exit with vector copies under way.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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
  uint32_t packed;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Four 8 x 8 blocks of halves. Lane l names row l % 8 of block l / 8.
__device__ __forceinline__ void load_blocks(uint32_t (&blocks)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(row_address)
               : "memory");
}

// One warp's product, sums[16][8] += A[16][16] * B[16][8], with the registers laid out as in warpgroup.cuh.
__device__ __forceinline__ void warp_multiply(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// As load_blocks, with each block transposed on the way.
__device__ __forceinline__ void load_transposed(uint32_t (&blocks)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(row_address)
               : "memory");
}

__device__ __forceinline__ void store_transposed(uint32_t row_address, const uint32_t (&blocks)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3])
               : "memory");
}

__device__ __forceinline__ uint32_t warp_max(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }
__device__ __forceinline__ uint32_t warp_min(uint32_t value) { return __reduce_min_sync(kAllLanes, value); }

// ---- Global memory ----

// Adds without waiting for the old values. No two threads of a kernel add to one place, so the order is fixed.
__device__ __forceinline__ void add_pair(float* destination, float first, float second) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(destination), "f"(first), "f"(second) : "memory");
}

// Publishes earlier writes, and sees those of everyone who counted before. Wraps to 0 after `last`.
__device__ __forceinline__ uint32_t count_arrival(uint32_t* counter, uint32_t last) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

}  // namespace outrider::kernels::cuda
