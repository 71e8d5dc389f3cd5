// What the kernels of delta_prefill.cu are given, and what they hand on.
#pragma once

#include "kernels/cuda/device/delta_state.cuh"
#include "kernels/cuda/device/tiles.cuh"

namespace outrider::kernels::cuda {

constexpr int kHeadTileBytes = kTileRows * kDeltaHead * 2;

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

  __device__ KeyRecord& key_record(int chunk, int head) const {
    return scratch.keys[chunk * op.shape.num_key_heads + head % op.shape.num_key_heads];
  }
  __device__ ValueRecord& value_record(int chunk, int head) const {
    return scratch.values[chunk * op.shape.num_value_heads + head];
  }
};

}  // namespace outrider::kernels::cuda
