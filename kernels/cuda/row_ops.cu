// Small ops on rows that only some families need.
#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/embedding.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;
constexpr float kRootHalf = 0.70710678119F;

struct CapParams {
  float* logits;
  int num_tokens;
  float cap;
};

__global__ void __launch_bounds__(kThreads) cap_kernel(const CapParams p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const int token = blockIdx.y * kThreads + threadIdx.x;
  if (token >= p.num_tokens) return;
  float& logit = p.logits[static_cast<size_t>(blockIdx.x) * p.num_tokens + token];
  logit = p.cap * tanhf(logit / p.cap);
}

__global__ void __launch_bounds__(kThreads) activate_kernel(const ActivateOp op, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const size_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  if (column >= op.width) return;
  __half* at = static_cast<__half*>(op.rows.data) + row * op.width + column;
  float values[8];
  float factors[8] = {1, 1, 1, 1, 1, 1, 1, 1};
  unpack_vector(load<uint4>(at), values);
  if (op.factors.data != nullptr) {
    unpack_vector(load<uint4>(static_cast<const __half*>(op.factors.data) + row * op.factor_stride + column), factors);
  }
  const Gating gating(op.activation);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float x = values[i];
    values[i] =
        op.activation == Activation::kExactGelu ? 0.5F * x * erfcf(-x * kRootHalf) * factors[i] : gating(x, factors[i]);
  }
  store(at, pack_vector(values));
}

struct LayerInputsParams {
  LayerInputsOp op;  // its table is a host object
  StepPlan plan;
  PackedSegment table;
  const TokenId* slot_tokens;
  int width;
};

// A block holds one row. Its shared memory has the factor that norms each slice.
__global__ void __launch_bounds__(kThreads) layer_inputs_kernel(const LayerInputsParams p, uint64_t* stamp) {
  extern __shared__ float slice_factors[];
  let_next_kernel_start();
  wait_for_inputs(stamp);
  if (blockIdx.x >= p.plan.counts->num_rows) return;
  const LayerInputsOp& op = p.op;
  const int warp = threadIdx.x / 32;
  __half* row = static_cast<__half*>(op.rows.data) + static_cast<size_t>(blockIdx.x) * p.width;
  for (int slice = warp; slice * op.slice_width < p.width; slice += kWarps) {
    float squares = 0;
    for (int i = threadIdx.x % 32; i < op.slice_width; i += 32) {
      const float value = __half2float(row[slice * op.slice_width + i]) * op.projection_gain;
      squares = fmaf(value, value, squares);
    }
    const float factor = op.projection_gain * rsqrtf(lanes_sum(squares) / op.slice_width + op.epsilon);
    if (threadIdx.x % 32 == 0) slice_factors[slice] = factor;
  }
  __syncthreads();
  const float table_gain = sqrtf(op.slice_width);
  const TokenId token = resolve_token(p.plan.rows[blockIdx.x], p.slot_tokens);
  look_up_row(p.table, token, p.width, warp, kWarps, [&](int column, float2 entry) {
    const float2 values = unpack_halves(load<uint32_t>(row + column));
    const auto weights = load<float2>(op.norm_weight + column % op.slice_width);
    const float factor = slice_factors[column / op.slice_width];
    store(row + column, pack_halves((values.x * factor * weights.x + table_gain * entry.x) * kRootHalf,
                                    (values.y * factor * weights.y + table_gain * entry.y) * kRootHalf));
  });
}

}  // namespace

void launch_cap(StepContext& step, float* logits, int num_tokens, float cap) {
  if (step.sizes.num_outputs == 0) return;
  const dim3 blocks(step.sizes.num_outputs, ceil_div(num_tokens, kThreads));
  step.queue->launch("cap logits", cap_kernel, {blocks, kThreads}, CapParams{logits, num_tokens, cap});
}

void launch_activate(StepContext& step, const ActivateOp& op) {
  const dim3 blocks(step.sizes.num_rows, ceil_div(op.width, kThreads * 8));
  step.queue->launch("activate", activate_kernel, {blocks, kThreads}, op);
}

void launch_layer_inputs(StepContext& step, const LayerInputsOp& op) {
  const int width = op.table->spec().num_inputs;
  const int shared_bytes = width / op.slice_width * sizeof(float);
  step.queue->launch("layer inputs", layer_inputs_kernel,
                     {static_cast<unsigned>(step.sizes.num_rows), kThreads, shared_bytes},
                     LayerInputsParams{op, step.plan, packed(*op.table).segments()[0].packed, step.slot_tokens, width});
}

}  // namespace outrider::kernels::cuda
