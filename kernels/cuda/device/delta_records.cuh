// What the kernels of delta_prefill.cu are given, and what they hand on.
#pragma once

#include "kernels/cuda/device/delta_state.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

constexpr int kHeadTileBytes = kTileRows * kDeltaHead * 2;
constexpr int kTasksPerHead = 2;

constexpr int kWarpRows = 16;  // of a product's sums

// A thread of a warpgroup.
struct Member {
  // Its number is hidden from the compiler, which would keep all that follows from it in registers throughout a loop.
  __device__ __forceinline__ static Member anew() {
    unsigned thread = threadIdx.x;
    asm volatile("" : "+r"(thread));
    return {thread % kWarpgroupThreads};
  }

  __device__ __forceinline__ int warp() const { return thread / 32; }
  __device__ __forceinline__ int lane() const { return thread % 32; }
  // Where its sum number i lies in a product, and in a panel of halves.
  __device__ __forceinline__ int sum_row(int i) const { return warp() * kWarpRows + lane() / 4 + i / 2 % 2 * 8; }
  __device__ __forceinline__ int sum_column(int i) const { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
  __device__ __forceinline__ int sum_offset(int i) const {
    return panel_offset(sum_row(0), i / 4) + i / 2 % 2 * 8 * kPanelRowBytes + thread % 4 * 4;
  }

  unsigned thread;
};

// What the first kernel leaves for the second, as tiles that the tensor cores read.
struct KeyRecord {
  std::byte queries[kHeadTileBytes];
  std::byte keys[kHeadTileBytes];
};

struct ValueRecord {
  std::byte values[kHeadTileBytes];
  std::byte solver[kTilePanelBytes];  // T
  std::byte scores[kTilePanelBytes];  // P
  float decays_from_start[kTileRows];
  float decays_to_end[kTileRows];
};

struct DeltaScratch {
  KeyRecord* keys;      // [chunks][key heads]
  ValueRecord* values;  // [chunks][value heads]
};

struct DeltaPrefillParams {
  DeltaNetOp op;
  StepPlan plan;
  DeltaScratch scratch;
  uint32_t* counters;  // zero between ops
  int num_tasks;       // of the first kernel

  __host__ __device__ int tasks_per_chunk() const {
    return op.shape.num_key_heads + ceil_div(op.shape.num_value_heads, 2);
  }
  __device__ uint32_t* num_taken_tasks() const { return counters; }
  // Of the kTasksPerHead that a value head's chunk needs.
  __device__ uint32_t* num_finished_tasks(int chunk, int head) const {
    return counters + 1 + chunk * op.shape.num_value_heads + head;
  }

  __device__ KeyRecord& key_record(int chunk, int head) const {
    return scratch.keys[chunk * op.shape.num_key_heads + head % op.shape.num_key_heads];
  }
  __device__ ValueRecord& value_record(int chunk, int head) const {
    return scratch.values[chunk * op.shape.num_value_heads + head];
  }
};

}  // namespace outrider::kernels::cuda
