// How a warpgroup convolves a chunk's query, key or value for delta_prefill.cu, in place in shared memory.
//
// A thread takes 8 channels of 8 tokens. Tokens past the run's end get finite values, which their gates cancel.
#pragma once

#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/delta_records.cuh"

namespace outrider::kernels::cuda {

constexpr int kHeadVectors = kDeltaHead / 8;
constexpr int kConvolvedRows = kTileRows * kHeadVectors / kWarpgroupThreads;

// What a convolution needs beside its tile.
struct ConvolutionInputs {
  float4 taps[8][kHeadVectors];
  uint4 earlier[kConvHistory][kHeadVectors];
};

// One token's query or key.
struct UnroundedHead {
  float4 quads[kDeltaHead / 4];
};

// Where the thread's token number i lies in the tile.
class ConvolvedRows {
 public:
  __device__ __forceinline__ explicit ConvolvedRows(Member me)
      : first_offset_(tile_offset(me.thread / kHeadVectors * kConvolvedRows, me.thread % kHeadVectors)) {}

  __device__ __forceinline__ int offset(int i) const { return first_offset_ ^ panel_offset(i, 0); }

 private:
  int first_offset_;
};

// Starts the copies. `part` is 0 for the query, 1 for the key and 2 for the value.
__device__ __forceinline__ void fetch_convolution(const DeltaHead& head, int part, int first_token, std::byte* tile,
                                                  ConvolutionInputs& inputs) {
  const Member me = Member::anew();
  const ConvolvedRows rows(me);
  const int group = me.thread / kHeadVectors;
  const int own = part * kDeltaHead + me.thread % kHeadVectors * 8;
  uint4 vectors[kConvolvedRows];
#pragma unroll
  for (int i = 0; i < kConvolvedRows; ++i) {
    const __half* source = head.clamped_input(first_token + group * kConvolvedRows + i, own);
    if constexpr (target().has_async_copies()) {
      vector_copy(shared_address(tile + rows.offset(i)), source);
    } else {
      vectors[i] = load<uint4>(source);
    }
  }
#pragma unroll
  for (int i = 0; !target().has_async_copies() && i < kConvolvedRows; ++i) store(tile + rows.offset(i), vectors[i]);

  vector_copy(shared_address(&inputs.taps[me.thread % 8][me.thread / 8]),
              head.conv_taps(part * kDeltaHead + me.thread));
  const __half* earlier =
      first_token > 0 ? head.clamped_input(first_token - kConvHistory + group, own) : head.history(group, own);
  const bool has_earlier = first_token > 0 || head.has_history();
  vector_copy_if(group < kConvHistory, shared_address(inputs.earlier) + me.thread * sizeof(uint4), earlier,
                 has_earlier);
}

class TileConvolution {
 public:
  // Once all copies have landed.
  __device__ __forceinline__ TileConvolution(Member me, std::byte* tile, const ConvolutionInputs& inputs)
      : rows_(me), tile_(tile) {
    const int vector = me.thread % kHeadVectors;
#pragma unroll
    for (int c = 0; c < 8; ++c) taps_[c] = inputs.taps[c][vector];
    float unused[8];
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) {
      const void* neighbours = tile + rows_.offset(kConvolvedRows - kConvHistory + i) - kConvolvedRows * kPanelRowBytes;
      push(load<uint4>(me.thread < kHeadVectors ? &inputs.earlier[i][vector] : neighbours), unused);
    }
    sync_warpgroup();  // the neighbour's inputs may now be overwritten
  }

  // If it `normalizes`, it also leaves the first token unrounded in `first_token`. If it `copies`, it also writes the
  // tile to `copy`. The loop stays rolled, so that the kernel fits the instruction cache.
  __device__ __forceinline__ void run(bool normalizes, float epsilon, UnroundedHead& first_token, std::byte* copy,
                                      bool copies) {
#pragma unroll 1
    for (int first = 0; first < kConvolvedRows; first += 2) {
      float y[2][8];
#pragma unroll
      for (int i = 0; i < 2; ++i) push(load<uint4>(tile_ + rows_.offset(first + i)), y[i]);
#pragma unroll
      for (int i = 0; i < 16; ++i) y[i / 8][i % 8] = silu(y[i / 8][i % 8]);
      if (normalizes) {
        const float scales[2] = {rsqrtf(lanes_sum<kHeadVectors>(sum_of_squares(y[0])) + epsilon),
                                 rsqrtf(lanes_sum<kHeadVectors>(sum_of_squares(y[1])) + epsilon)};
#pragma unroll
        for (int i = 0; i < 16; ++i) y[i / 8][i % 8] *= scales[i / 8];
        const int thread = Member::anew().thread;
        if (first == 0 && thread < kHeadVectors) {
          first_token.quads[2 * thread] = {y[0][0], y[0][1], y[0][2], y[0][3]};
          first_token.quads[2 * thread + 1] = {y[0][4], y[0][5], y[0][6], y[0][7]};
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 vector = pack_vector(y[i]);
        store(tile_ + rows_.offset(first + i), vector);
        if (copies) store(copy + rows_.offset(first + i), vector);
      }
    }
  }

 private:
  __device__ __forceinline__ void push(uint4 vector, float (&sums)[8]) {
    float inputs[8];
    unpack_vector(vector, inputs);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      sums[c] = fmaf(taps_[c].w, inputs[c], pending_[c].z);
      pending_[c] = {taps_[c].x * inputs[c], fmaf(taps_[c].y, inputs[c], pending_[c].x),
                     fmaf(taps_[c].z, inputs[c], pending_[c].y)};
    }
  }

  ConvolvedRows rows_;
  std::byte* tile_;
  float4 taps_[8];
  float3 pending_[8] = {};  // what earlier inputs give to the third token from now, the second and the next
};

}  // namespace outrider::kernels::cuda
