// The layer norm of encoders. Its rows are narrow, so a warp takes a whole one, and rereads it from the cache.
#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/launchers.h"
#include "kernels/encoder_ops.h"

namespace outrider::kernels::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpColumns = 32 * 4;

struct LayerNormParams {
  LayerNormOp op;
  StepPlan plan;
};

__device__ __forceinline__ const float* table_row(const float* table, int num_rows, int index, int width) {
  return num_rows > 0 ? table + static_cast<size_t>(min(index, num_rows - 1)) * width : nullptr;
}

__device__ __forceinline__ float4 plus_row(float4 values, const float* row, int column) {
  if (row == nullptr) return values;
  const auto more = load<float4>(row + column);
  return {values.x + more.x, values.y + more.y, values.z + more.z, values.w + more.w};
}

__global__ void __launch_bounds__(kWarps * 32) layer_norm_kernel(const LayerNormParams p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const LayerNormOp& op = p.op;
  const int row = blockIdx.x * kWarps + threadIdx.x / 32;
  if (row >= p.plan.counts->num_rows) return;
  const RowPlan planned = p.plan.rows[row];
  const int type = token_type(planned.position, p.plan.second_segment_positions[planned.slot]);
  const float* position_row = table_row(op.positions, op.num_positions, planned.position, op.width);
  const float* type_row = table_row(op.types, op.num_types, type, op.width);
  const size_t row_offset = static_cast<size_t>(row) * op.width;
  const auto input = [&](int column, float mean) {
    const auto stream = load<float4>(op.residual + row_offset + column);
    const float4 x = plus_row(plus_row(stream, position_row, column), type_row, column);
    return float4{x.x - mean, x.y - mean, x.z - mean, x.w - mean};
  };
  const int first_column = threadIdx.x % 32 * 4;

  float sum = 0;
  for (int column = first_column; column < op.width; column += kWarpColumns) {
    const float4 x = input(column, 0);
    sum += (x.x + x.y) + (x.z + x.w);
  }
  const float mean = lanes_sum(sum) / op.width;

  float squares = 0;
  for (int column = first_column; column < op.width; column += kWarpColumns) {
    const float4 d = input(column, mean);
    squares += d.x * d.x + d.y * d.y + d.z * d.z + d.w * d.w;
  }
  const float scale = rsqrtf(lanes_sum(squares) / op.width + op.epsilon);

  for (int column = first_column; column < op.width; column += kWarpColumns) {
    const float4 d = input(column, mean);
    const auto w = load<float4>(op.weight_and_bias + column);
    const float4 y = plus_row({d.x * scale * w.x, d.y * scale * w.y, d.z * scale * w.z, d.w * scale * w.w},
                              op.weight_and_bias + op.width, column);
    store(op.residual + row_offset + column, y);
    store(static_cast<__half*>(op.normed.data) + row_offset + column,
          uint2{pack_halves(y.x, y.y), pack_halves(y.z, y.w)});
  }
}

}  // namespace

void launch_layer_norm(StepContext& step, const LayerNormOp& op) {
  const auto num_blocks = static_cast<unsigned>(ceil_div(step.sizes.num_rows, kWarps));
  step.queue->launch("layer norm", layer_norm_kernel, {num_blocks, kWarps * 32}, LayerNormParams{op, step.plan});
}

}  // namespace outrider::kernels::cuda
