// What the kernels of attention.cu are given.
#pragma once

#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/step_plan.h"

namespace outrider::kernels::cuda {

// Below every score, yet finite, so that a row which sees no key in a split has zero weight rather than NaN.
constexpr float kNoScore = -1e30F;

struct AttentionScratch {
  __half* queries;       // [rows][heads][padded head]
  float* partials;       // [partial rows][heads][padded head], not yet divided by their sums
  float2* partial_sums;  // [partial rows][heads]: the highest score (base 2), and the sum of weights relative to it
};

struct AttentionParams {
  AttentionOp op;
  StepPlan plan;
  AttentionScratch scratch;
  int padded_head;

  __host__ __device__ int first_prepared_head() const { return op.input.data == nullptr ? op.shape.num_heads : 0; }

  // Heads count through queries, keys and values.
  __device__ const __half* input(int row, int head) const {
    const AttentionShape& shape = op.shape;
    const int cached_head = head - shape.num_heads;
    const bool is_split = op.keys_values.data != nullptr;
    if (is_split && cached_head >= 0) {
      return static_cast<const __half*>(op.keys_values.data) +
             (static_cast<size_t>(row) * 2 * shape.num_kv_heads + cached_head) * shape.head_size;
    }
    const int offset = cached_head < 0 ? head * shape.head_size * (shape.gated ? 2 : 1)
                                       : shape.query_width() + cached_head * shape.head_size;
    return static_cast<const __half*>(op.input.data) +
           static_cast<size_t>(row) * (is_split ? shape.query_width() : shape.input_width()) + offset;
  }
  __device__ const __half* gate(int row, int head) const { return input(row, head) + op.shape.head_size; }
  __device__ __half* output(int row, int head) const {
    return static_cast<__half*>(op.output.data) +
           (static_cast<size_t>(row) * op.shape.num_heads + head) * op.shape.head_size;
  }
  __device__ std::byte* cache_tile(int page, int kv_head, bool values) const {
    return op.pages.base + page * op.pages.stride_bytes + (2 * kv_head + values) * kTileRows * padded_head * 2;
  }
};

}  // namespace outrider::kernels::cuda
