// The kernel of device/delta_decode.cuh: a block for each head of each short run.
#include <string>

#include "kernels/cuda/chain.h"
#include "kernels/cuda/device/delta_decode.cuh"

namespace outrider::kernels::cuda {
namespace {

struct Params {
  DeltaNetOp op;
  StepPlan plan;
};

__global__ void __launch_bounds__(kDeltaThreads, 2)
    delta_decode_kernel(const __grid_constant__ Params p, uint64_t* stamp) {
  __shared__ DeltaShared shared;
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  if (blockIdx.y >= p.plan.counts->num_short_runs) return;
  const RunPlan run = p.plan.short_runs[blockIdx.y];
  const DeltaHead head(p.op, run, blockIdx.x);
  DeltaMatrix matrix;
  head.load_matrix(matrix, held_share());
  decode_head<kMaxShortRunRows>(
      p.op, run, head, matrix, shared, [&] { wait_for_inputs(stamp); }, [] {});
}

}  // namespace

size_t delta_slot_bytes(const DeltaNetShape& shape) {
  if (shape.head_size != kDeltaHead || shape.conv_taps != kConvTaps) {
    throw BackendError("CUDA runs delta-net heads of size 128 with 4 convolution taps, not size " +
                       std::to_string(shape.head_size) + " with " + std::to_string(shape.conv_taps) + "; use -ngl 0");
  }
  return static_cast<size_t>(shape.num_value_heads) * delta_head_bytes(shape.max_drafts);
}

std::vector<StateRange> delta_lasting_ranges(const DeltaNetShape& shape) {
  std::vector<StateRange> ranges;
  for (int head = 0; head < shape.num_value_heads; ++head) {
    const size_t start = static_cast<size_t>(head) * delta_head_bytes(shape.max_drafts);
    ranges.push_back({start, kDeltaMatrixBytes});
    ranges.push_back({start + kDeltaMatrixBytes + shape.max_drafts * sizeof(LoggedDraft),
                      kConvHistory * kHeadChannels * sizeof(__half)});
  }
  return ranges;
}

void launch_delta_decode(StepContext& step, const DeltaNetOp& op) {
  if (step.sizes.num_short_runs == 0) return;
  const dim3 blocks(op.shape.num_value_heads, step.sizes.num_short_runs);
  const KernelWork work{.num_bytes = 2.0 * blocks.x * blocks.y * kDeltaMatrixBytes};
  if (step.chain->try_add_delta_net(op, work)) return;
  step.queue->note_work(work);
  step.queue->launch("delta decode", delta_decode_kernel, {blocks, kDeltaThreads}, Params{op, step.plan});
}

}  // namespace outrider::kernels::cuda
