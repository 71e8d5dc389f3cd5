// How a warp chooses one row's experts.
#pragma once

#include "kernels/cuda/device/math.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxUsedExperts = 31;  // a lane for each, and one for the shared expert

struct ExpertChoice {
  int expert;  // num_experts for the shared one
  float weight;
};

struct Router {
  const float* expert_scales;
  int num_experts;
  int num_used;
  int pairs_per_row;
};

// Lane i gets choice i, best first and the shared expert last. `logits[i]` is that of expert 32i + lane.
template <int kLaneExperts>
__device__ __forceinline__ ExpertChoice choose_experts(const Router& router, const float (&logits)[kLaneExperts],
                                                       float shared_gate) {
  const int lane = threadIdx.x % 32;
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) keys[i] = i * 32 + lane < router.num_experts ? ordered_bits(logits[i]) : 0;

  int expert = router.num_experts;
  float logit = shared_gate;
#pragma unroll 1
  for (int choice = 0; choice < router.num_used; ++choice) {
    uint32_t own_best = 0;
#pragma unroll
    for (const uint32_t key : keys) own_best = max(own_best, key);
    const uint32_t best = warp_max(own_best);
    uint32_t winner = 0;  // worked out while the maximum is on its way
#pragma unroll
    for (int i = kLaneExperts - 1; i >= 0; --i) winner = keys[i] == own_best ? i * 32 + lane : winner;
    winner = warp_min(own_best == best ? winner : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = winner == i * 32 + lane ? 0 : keys[i];
    if (lane == choice) {
      expert = winner;
      logit = from_ordered_bits(best);
    }
  }
  const bool is_routed = lane < router.num_used;
  const float scale = is_routed && router.expert_scales != nullptr ? router.expert_scales[expert] : 1;
  const float highest = __shfl_sync(kAllLanes, logit, 0);
  const float share = is_routed ? expf(logit - highest) : 0;
  const float total = lanes_sum(share);
  return {expert, is_routed ? share / total * scale : sigmoid(logit)};
}

}  // namespace outrider::kernels::cuda
