// The arguments of the op that only encoders need.
#pragma once

#include "kernels/ops.h"

namespace outrider::kernels {

// With x = residual + the row's position embedding + its type embedding, and d = x - mean(x):
// residual = normed = weight * d / sqrt(mean(d^2) + epsilon) + bias.
struct LayerNormOp {
  float* residual = nullptr;  // [rows][width]
  Activations normed;         // [rows][width]
  int width = 0;
  const float* weight_and_bias = nullptr;  // [2][width]
  float epsilon = 0;

  // A table with no rows adds nothing, and an index past the end of one takes its last row.
  const float* positions = nullptr;  // [num_positions][width]
  int num_positions = 0;
  const float* types = nullptr;  // [num_types][width], indexed by token_type
  int num_types = 0;
};

constexpr int token_type(int position, int second_segment_position) {
  return second_segment_position > 0 && position >= second_segment_position ? 1 : 0;
}

}  // namespace outrider::kernels
