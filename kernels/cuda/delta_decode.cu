// The delta rule for short runs, token by token: convolution, recurrence and gated norm in one kernel. A block keeps
// one head's state in registers, and fetches it while the projection before it is still running.
#include <string>

#include "kernels/cuda/device/delta_state.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

struct Params {
  DeltaNetOp op;
  StepPlan plan;
};

__global__ void __launch_bounds__(kDeltaThreads, 2)
    delta_decode_kernel(const __grid_constant__ Params p, uint64_t* stamp) {
  __shared__ __align__(16) float channels[kHeadChannels];
  __shared__ float channel_squares[kDeltaThreads / 32];  // two warps make the query, and the next two the key
  __shared__ float2 shared_gates;
  __shared__ float scratch[kDeltaThreads / 32];
  let_next_kernel_start();
  if (blockIdx.y >= p.plan.counts->num_short_runs) return;
  const RunPlan run = p.plan.short_runs[blockIdx.y];
  const DeltaHead head(p.op, run, blockIdx.x);
  const int lane = threadIdx.x % 32;
  const int first_value = threadIdx.x / 32 * 16 + lane / 4;  // the thread's other row is 8 further on
  const int written_value = first_value + lane % 2 * 8;      // by the first two lanes of each four

  DeltaMatrix matrix;
  head.load_matrix(matrix);
  const bool convolves = threadIdx.x < kHeadChannels / 2;
  const int own = convolves ? threadIdx.x * 2 : 0;
  const float4 taps[2] = {head.conv_taps(own), head.conv_taps(own + 1)};
  uint32_t history[kConvHistory];
#pragma unroll
  for (int i = 0; i < kConvHistory; ++i) history[i] = convolves ? head.conv_input<uint32_t>(i - kConvHistory, own) : 0;
  const float2 decay_weights = head.decay_weights();
  const float norm_weight = p.op.norm_weight[written_value];
  wait_for_inputs(stamp);

  for (int token = 0; token < run.num_rows; ++token) {
    const __half z = head.z(token)[written_value];
    if (convolves) {
      const uint32_t current = head.conv_input<uint32_t>(token, own);
      const float2 u[kConvTaps] = {unpack_halves(history[0]), unpack_halves(history[1]), unpack_halves(history[2]),
                                   unpack_halves(current)};
      const float2 y = {convolve(taps[0], u[0].x, u[1].x, u[2].x, u[3].x),
                        convolve(taps[1], u[0].y, u[1].y, u[2].y, u[3].y)};
      history[0] = history[1];
      history[1] = history[2];
      history[2] = current;
      store(channels + own, y);
      const float squares = lanes_sum(y.x * y.x + y.y * y.y);
      if (lane == 0) channel_squares[threadIdx.x / 32] = squares;
    } else if (threadIdx.x == kDeltaThreads - 1) {
      const float2 gates = head.gates(token, decay_weights);
      shared_gates = {expf(gates.x), gates.y};
    }
    __syncthreads();

    const float query_scale = rsqrtf(channel_squares[0] + channel_squares[1] + p.op.epsilon) * kQueryScale;
    const float key_scale = rsqrtf(channel_squares[2] + channel_squares[3] + p.op.epsilon);
    const auto [decay, beta] = shared_gates;
    const float* query = channels + lane % 4 * 2;
    const float* key = query + kDeltaHead;
    float2 recalled[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const auto k = load<float2>(key + i / 2 * 8);
      recalled[i % 2] = {fmaf(matrix[2 * i], k.x, recalled[i % 2].x), fmaf(matrix[2 * i + 1], k.y, recalled[i % 2].y)};
    }
    float update[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float predicted = lanes_sum<4>(recalled[h].x + recalled[h].y) * key_scale * decay;
      update[h] = beta * (channels[2 * kDeltaHead + first_value + 8 * h] - predicted) * key_scale;
    }
    __syncwarp();  // so that the key is read again rather than kept in 32 registers
    float2 read[2] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const auto k = load<float2>(key + i / 2 * 8);
      const auto q = load<float2>(query + i / 2 * 8);
      matrix[2 * i] = fmaf(k.x, update[i % 2], matrix[2 * i] * decay);
      matrix[2 * i + 1] = fmaf(k.y, update[i % 2], matrix[2 * i + 1] * decay);
      read[i % 2] = {fmaf(matrix[2 * i], q.x, read[i % 2].x), fmaf(matrix[2 * i + 1], q.y, read[i % 2].y)};
    }
    const float first = lanes_sum<4>(read[0].x + read[0].y);
    const float second = lanes_sum<4>(read[1].x + read[1].y);
    const float output = (lane % 2 == 0 ? first : second) * query_scale;
    const bool writes = lane % 4 < 2;
    const float scale = rsqrtf(block_sum(writes ? output * output : 0, scratch) / kDeltaHead + p.op.epsilon);
    if (writes) head.output(token)[written_value] = to_half(output * scale * norm_weight * silu(__half2float(z)));
  }

  head.store_matrix(matrix);
  if (!convolves) return;
#pragma unroll
  for (int i = 0; i < kConvHistory; ++i) store(head.history(i, own), history[i]);
}

}  // namespace

size_t delta_slot_bytes(const DeltaNetShape& shape) {
  if (shape.head_size != kDeltaHead || shape.conv_taps != kConvTaps) {
    throw BackendError("CUDA runs delta-net heads of size 128 with 4 convolution taps, not size " +
                       std::to_string(shape.head_size) + " with " + std::to_string(shape.conv_taps) + "; use -ngl 0");
  }
  return static_cast<size_t>(shape.num_value_heads) * kDeltaHeadBytes;
}

void launch_delta_decode(StepContext& step, const DeltaNetOp& op) {
  if (step.sizes.num_short_runs == 0) return;
  const dim3 blocks(op.shape.num_value_heads, step.sizes.num_short_runs);
  step.queue->launch("delta decode", delta_decode_kernel, {blocks, kDeltaThreads}, Params{op, step.plan});
}

}  // namespace outrider::kernels::cuda
