// How a warp chooses one row's experts.
#pragma once

#include "kernels/cuda/device/math.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxUsedExperts = 31;  // a lane for each, and one for the shared expert

struct Router {
  const float* logits;  // [rows][num_experts + 1]; the last is the shared expert's gate
  const float* expert_scales;
  int num_experts;
  int num_used;
  int pairs_per_row;
};

struct ExpertChoice {
  int expert;  // Router::num_experts for the shared one
  float weight;
};

// Lane i gets choice i, best first and the shared expert last. Only the first `num_choices` experts are sought, and the
// weights mean nothing unless that is all of them.
template <int kLaneExperts>
__device__ __forceinline__ ExpertChoice choose_experts(const Router& router, int row, int num_choices) {
  const int lane = threadIdx.x % 32;
  const float* logits = router.logits + row * (router.num_experts + 1);
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const float value = __ldcg(logits + min(i * 32 + lane, router.num_experts));
    keys[i] = i * 32 + lane < router.num_experts ? ordered_bits(value) : 0;
  }

  int expert = router.num_experts;
  float logit = lane == router.num_used && lane < router.pairs_per_row ? __ldcg(logits + expert) : -INFINITY;
#pragma unroll 1
  for (int choice = 0; choice < num_choices; ++choice) {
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
  const bool is_routed = lane < num_choices;
  const float scale = is_routed && router.expert_scales != nullptr ? router.expert_scales[expert] : 1;
  const float highest = __shfl_sync(kAllLanes, logit, 0);
  const float share = is_routed ? expf(logit - highest) : 0;
  const float total = lanes_sum(share);
  return {expert, is_routed ? share / total * scale : sigmoid(logit)};
}

}  // namespace outrider::kernels::cuda
