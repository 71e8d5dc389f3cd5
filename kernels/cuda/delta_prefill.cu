// The delta rule for long runs, 64 tokens at a time, as matrix products.
//
// Within a chunk, with G the running sum of log decays and S the state before it, the updates U solve
//   (I + A) U = beta * (V - exp(G) * K S),   A[i][j] = beta[i] * exp(G[i] - G[j]) * k[i].k[j] for j < i,
// and then O = exp(G) * Q S + P U,   P[i][j] = exp(G[i] - G[j]) * q[i].k[j] for j <= i,
// and S becomes exp(G[last]) * S + K' (exp(G[last] - G) * U).
// The first kernel makes what does not depend on S, for all chunks at once: Q, K, V, P and T = (I + A)^-1 * beta.
// The second carries S through a run's chunks, and applies the gated norm to O.
#include <algorithm>

#include "kernels/cuda/device/delta_prepare.cuh"
#include "kernels/cuda/device/delta_scan.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

static_assert(kDeltaChunkRows == kTileRows);

DeltaScratch carve(const StepLimits& limits, Carver& carver) {
  const size_t num_chunks = max_delta_chunks(limits);
  return {carver.take<KeyRecord>(num_chunks * limits.delta_net->num_key_heads),
          carver.take<ValueRecord>(num_chunks * limits.delta_net->num_value_heads)};
}

// A scan block needs a multiprocessor for as long as its run lasts. If those are few, the first kernel leaves them
// free.
int num_prepare_blocks(const StepContext& step, int num_tasks, int num_scan_blocks) {
  if (!step.queue->target().is_hopper) return num_tasks;
  const int num_multiprocessors = step.queue->num_multiprocessors();
  const int num_reserved = 2 * num_scan_blocks <= num_multiprocessors ? num_scan_blocks : 0;
  return std::min({num_tasks, num_multiprocessors - num_reserved, std::max(1, step.tuning.delta_prepare_blocks)});
}

}  // namespace

size_t delta_scratch_bytes(const StepLimits& limits) {
  Carver carver;
  if (limits.delta_net) carve(limits, carver);
  return carver.used_bytes();
}

size_t num_delta_counters(const StepLimits& limits) {
  return limits.delta_net ? 1 + static_cast<size_t>(max_delta_chunks(limits)) * limits.delta_net->num_value_heads : 0;
}

void launch_delta_prefill(StepContext& step, const DeltaNetOp& op) {
  if (step.sizes.num_long_runs == 0) return;
  Queue& queue = *step.queue;
  const Target running = queue.target();
  Carver carver(step.scratch);
  DeltaPrefillParams params{op, step.plan, carve(step.limits, carver), step.delta_counters};
  params.num_tasks = step.sizes.num_chunks * params.tasks_per_chunk();
  const dim3 scan_blocks(op.shape.num_value_heads, step.sizes.num_long_runs);
  const dim3 prepare_blocks(num_prepare_blocks(step, params.num_tasks, scan_blocks.x * scan_blocks.y));
  queue.launch("delta prepare", prepare_kernel,
               {prepare_blocks, num_preparers(running) * kWarpgroupThreads,
                num_preparers(running) * preparer_shared_bytes(op.shape)},
               params);
  queue.launch("delta scan", scan_kernel, {scan_blocks, scan_threads(running), scan_shared_bytes(running)}, params);
}

}  // namespace outrider::kernels::cuda
