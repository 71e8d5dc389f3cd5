// The expert block. Routing and grouping happen on the device, so the launches are the same whatever is chosen.
#include <algorithm>
#include <string>

#include "kernels/cuda/adapters.h"
#include "kernels/cuda/chain.h"
#include "kernels/cuda/device/routing.cuh"

namespace outrider::kernels::cuda {
namespace {

constexpr int kRouterWarps = 8;
constexpr int kRouterThreads = kRouterWarps * 32;
constexpr int kMinTileRows = 8;
constexpr int kSpareTiles = 1024;  // products read an entry for each block past the table's end

int pairs_per_row(const ExpertsShape& shape) { return shape.num_used + (shape.shared_width > 0 ? 1 : 0); }
int hidden_stride(const ExpertsShape& shape) { return std::max(shape.expert_width, shape.shared_width); }
// Lists are copied in whole vectors.
int list_capacity(const StepLimits& limits) { return round_up(limits.max_rows, 4); }

struct Scratch {
  float* logits;    // [rows][experts + 1]
  float* weights;   // [pairs]
  ExpertWork work;  // expert e's pairs start at e * list_capacity
  __half* hidden;   // [pairs][hidden_stride]
  __half* outputs;  // [pairs][width]
};

Scratch carve(const StepLimits& limits, Carver& carver) {
  const ExpertsShape& shape = *limits.experts;
  const size_t num_lists = shape.num_experts + 1;
  const size_t num_pairs = static_cast<size_t>(limits.max_rows) * pairs_per_row(shape);
  const size_t num_tiles = num_pairs / kMinTileRows + num_lists + kSpareTiles;
  return {.logits = carver.take<float>(limits.max_rows * num_lists),
          .weights = carver.take<float>(num_pairs),
          .work = {.num_tiles = carver.take<int>(1),
                   .tiles = carver.take<ExpertTile>(num_tiles),
                   .pairs = carver.take<int>(list_capacity(limits) * num_lists),
                   .rows = carver.take<int>(list_capacity(limits) * num_lists),
                   .num_gated = carver.take<uint32_t>(num_tiles)},
          .hidden = carver.take<__half>(num_pairs * hidden_stride(shape)),
          .outputs = carver.take<__half>(num_pairs * shape.width)};
}

struct RouteParams {
  const StepCounts* counts;
  Scratch scratch;
  uint32_t* counters;  // pairs of each expert, of the shared one, and then blocks that are done
  Router router;
  int list_capacity;
  int tile_rows;
};

// One warp chooses a row's experts, and adds the row to their lists. The order within a list changes no result.
template <int kLaneExperts>
__device__ __forceinline__ void route_row(const RouteParams& p, int row, uint32_t* counters) {
  const int lane = threadIdx.x % 32;
  const int num_experts = p.router.num_experts;
  const float* row_logits = p.scratch.logits + row * (num_experts + 1);
  float logits[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) logits[i] = row_logits[min(i * 32 + lane, num_experts)];
  const auto [expert, weight] = choose_experts(p.router, logits, row_logits[num_experts]);
  if (lane >= p.router.pairs_per_row) return;
  const int pair = row * p.router.pairs_per_row + lane;
  p.scratch.weights[pair] = weight;
  const int entry = expert * p.list_capacity + atomicAdd(counters + expert, 1);
  p.scratch.work.pairs[entry] = pair;
  p.scratch.work.rows[entry] = row;
}

// The block that finishes last cuts the lists into tiles. A lone block counts in shared memory, which is quicker.
template <int kLaneExperts>
__global__ void __launch_bounds__(kRouterThreads) route_kernel(const RouteParams p, uint64_t* stamp) {
  __shared__ uint32_t own_counters[kMaxExperts + 1];
  __shared__ int num_tiles;
  __shared__ bool is_last;
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  const bool is_alone = gridDim.x == 1;
  const int num_rows = p.counts->num_rows;
  for (int i = threadIdx.x; i <= p.router.num_experts; i += kRouterThreads) own_counters[i] = 0;
  if (threadIdx.x == 0) num_tiles = 0;
  __syncthreads();
  wait_for_inputs(stamp);

  const int row = blockIdx.x * kRouterWarps + threadIdx.x / 32;
  if (row < num_rows) route_row<kLaneExperts>(p, row, is_alone ? own_counters : p.counters);
  __syncthreads();
  if (!is_alone) {
    if (threadIdx.x == 0)
      is_last = count_arrival(p.counters + p.router.num_experts + 1, gridDim.x - 1) == gridDim.x - 1;
    __syncthreads();
    if (!is_last) return;
  }

  // Downwards, so that the shared expert's tiles, which are full, tend to come first.
  for (int expert = p.router.num_experts - threadIdx.x; expert >= 0; expert -= kRouterThreads) {
    const int num_pairs = is_alone ? own_counters[expert] : atomicExch(p.counters + expert, 0);
    if (num_pairs == 0) continue;
    const bool is_shared = expert == p.router.num_experts;
    int tile = atomicAdd(&num_tiles, ceil_div(num_pairs, p.tile_rows));
    for (int first = 0; first < num_pairs; first += p.tile_rows) {
      p.scratch.work.num_gated[tile] = 0;
      p.scratch.work.tiles[tile++] = {is_shared ? 0 : expert, is_shared ? 1 : 0, expert * p.list_capacity + first,
                                      min(p.tile_rows, num_pairs - first)};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *p.scratch.work.num_tiles = num_tiles;
}

}  // namespace

size_t num_router_counters(const StepLimits& limits) { return limits.experts ? limits.experts->num_experts + 2 : 0; }

size_t experts_scratch_bytes(const StepLimits& limits) {
  if (!limits.experts) return 0;
  if (limits.experts->num_experts > kMaxExperts || limits.experts->num_used > kMaxUsedExperts) {
    throw BackendError("CUDA routes up to " + std::to_string(kMaxUsedExperts) + " of up to " +
                       std::to_string(kMaxExperts) + " experts; use -ngl 0");
  }
  Carver carver;
  carve(limits, carver);
  return carver.used_bytes();
}

void launch_experts(StepContext& step, const ExpertsOp& op) {
  const ExpertsShape& shape = op.shape;
  Carver carver(step.scratch);
  const Scratch scratch = carve(step.limits, carver);
  const int num_rows = step.sizes.num_rows;
  const int tile_rows = expert_tile_rows(step, shape);
  const auto* input = static_cast<const __half*>(op.stream.normed.data);

  const Router router{op.expert_scales, shape.num_experts, shape.num_used, pairs_per_row(shape)};
  const ExpertProduct gate_up{op.gate_up,     op.shared_gate_up,    input,          shape.width, scratch.work.rows,
                              scratch.hidden, hidden_stride(shape), op.gate_up_bias};
  const ExpertProduct down{op.down,         op.shared_down, scratch.hidden, hidden_stride(shape), scratch.work.pairs,
                           scratch.outputs, shape.width,    op.down_bias};

  launch_product(step, *op.router, op.router_bias, op.router_input.data != nullptr ? op.router_input.data : input,
                 num_rows, {scratch.logits, shape.num_experts + 1, Epilogue::kStoreFloat});
  if (op.adapters != nullptr) launch_router_terms(step, op, scratch.logits, shape.num_experts + 1);
  if (step.chain->try_add_experts(op, gate_up, down)) return;
  step.queue->launch(
      "route", shape.num_experts <= 256 ? route_kernel<8> : route_kernel<16>,
      {static_cast<unsigned>(ceil_div(num_rows, kRouterWarps)), kRouterThreads},
      RouteParams{step.plan.counts, scratch, step.router_counters, router, list_capacity(step.limits), tile_rows});
  if (op.adapters != nullptr) {
    launch_adapted_experts(step, *op.adapters, gate_up, down, scratch.work, tile_rows);
  } else {
    launch_expert_products(step, gate_up, down, scratch.work, tile_rows);
  }
  launch_norm(step, op.stream, shape.width, {{scratch.outputs, scratch.weights, pairs_per_row(shape)}});
}

}  // namespace outrider::kernels::cuda
