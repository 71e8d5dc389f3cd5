#include <algorithm>
#include <cmath>

#include "kernels/encoder_ops.h"
#include "kernels/host/host_backend.h"
#include "kernels/reference/math.h"

namespace outrider::kernels {
namespace {

void add_table_row(float* values, const float* table, int num_rows, int index, int width) {
  if (num_rows > 0) reference::add_scaled(values, 1, row_at(table, std::min(index, num_rows - 1), width), width);
}

void layer_norm_row(const LayerNormOp& op, int row, int position, int type) {
  const int width = op.width;
  float* values = row_at(op.residual, row, width);
  add_table_row(values, op.positions, op.num_positions, position, width);
  add_table_row(values, op.types, op.num_types, type, width);
  const auto mean = static_cast<float>(std::reduce(values, values + width, 0.0) / width);
  for (int i = 0; i < width; ++i) values[i] -= mean;
  reference::rms_norm(values, values, op.weight_and_bias, width, op.epsilon);
  reference::add_scaled(values, 1, op.weight_and_bias + width, width);
  std::copy_n(values, width, row_at(floats(op.normed), row, width));
}

}  // namespace

void HostBackend::layer_norm(const LayerNormOp& op) {
  constexpr int kRowsPerTask = 16;
  const int num_rows = step().num_rows();
  pool().for_each((num_rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task) {
    auto run = step().runs.begin();
    int first_row = 0;  // of that run
    for (int row = task * kRowsPerTask; row < std::min((task + 1) * kRowsPerTask, num_rows); ++row) {
      for (; row >= first_row + run->num_rows; ++run) first_row += run->num_rows;
      const int position = run->first_position + row - first_row;
      layer_norm_row(op, row, position, token_type(position, run->second_segment_position));
    }
  });
}

}  // namespace outrider::kernels
