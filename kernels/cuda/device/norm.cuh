// The norm of one row of the stream, by a block's first kNormThreads threads. The result does not depend on kVectors.
#pragma once

#include "kernels/cuda/device/math.cuh"
#include "kernels/ops.h"

namespace outrider::kernels::cuda {

inline constexpr int kNormWarps = 8;
inline constexpr int kNormThreads = kNormWarps * 32;

// `squares` has each warp's sum.
__device__ __forceinline__ float norm_scale(const float* squares, int width, float epsilon) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kNormWarps; ++warp) sum += squares[warp];
  return rsqrtf(__fadd_rn(__fdividef(sum, width), epsilon));
}

// A thread's share of a row: kVectors times four values, which are zero past the row's end.
template <int kVectors>
struct RowShare {
  float4 vectors[kVectors];

  __device__ __forceinline__ static int column(int i) { return (i * kNormThreads + static_cast<int>(threadIdx.x)) * 4; }

  __device__ __forceinline__ static RowShare read(const float* row, int width) {
    RowShare share;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) share.vectors[i] = column(i) < width ? load<float4>(row + column(i)) : float4{};
    return share;
  }

  // Calls body(column, vector) for those within the row.
  template <typename Body>
  __device__ __forceinline__ void for_each(int width, Body body) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column(i) < width) body(column(i), vectors[i]);
    }
  }

  // Replaces the values by their norm. `scratch` must not be written again before the block's next barrier.
  __device__ __forceinline__ void normalize(const RowShare& weights, int width, float epsilon, float* scratch) {
    float squares = 0;
#pragma unroll
    for (const float4& v : vectors) squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
    squares = lanes_sum(squares);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = squares;
    sync_first_threads<kNormThreads>();
    const float scale = norm_scale(scratch, width, epsilon);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 v = vectors[i];
      const float4 w = weights.vectors[i];
      vectors[i] = {v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w};
    }
  }

  // Adds what Stream calls b, with all that the stream asks for. `scale` is the stream's, or 1.
  __device__ __forceinline__ void add_branch(RowShare branch, const Stream& stream, const RowShare& branch_weights,
                                             float scale, int width, float* scratch) {
    const float gain = stream.gain;
#pragma unroll
    for (float4& b : branch.vectors) b = {b.x * gain, b.y * gain, b.z * gain, b.w * gain};
    if (stream.branch_norm != nullptr) branch.normalize(branch_weights, width, stream.epsilon, scratch);
    const auto add = [&](float value, float addend) { return __fadd_rn(value, addend) * scale; };
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 v = vectors[i];
      const float4 b = branch.vectors[i];
      vectors[i] = {add(v.x, b.x), add(v.y, b.y), add(v.z, b.z), add(v.w, b.w)};
    }
  }

  __device__ __forceinline__ void write(float* row, int width) const {
    for_each(width, [&](int at, float4 v) { store(row + at, v); });
  }

  __device__ __forceinline__ void write_halves(__half* row, int width) const {
    for_each(width, [&](int at, float4 v) { store(row + at, uint2{pack_halves(v.x, v.y), pack_halves(v.z, v.w)}); });
  }

  __device__ __forceinline__ void write_tap(const Stream& stream, size_t row, int width) const {
    if (stream.tap.data != nullptr)
      write_halves(static_cast<__half*>(stream.tap.data) + row * stream.tap_stride, width);
  }
};

}  // namespace outrider::kernels::cuda
