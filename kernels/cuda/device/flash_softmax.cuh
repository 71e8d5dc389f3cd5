// What the flash kernel has summed so far for a lane's two queries, in the registers that warpgroup.cuh describes.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

// For each page: weigh, take_weights, start_adding and finish_adding. The next page may be weighed before the last.
template <int kColumns>
class RunningSoftmax {
 public:
  __device__ __forceinline__ void begin_with_sink(int h, float sink) {
    highest[h] = fmaxf(sink * kLog2E, kNoScore);
    sums[h] = threadIdx.x % 4 == 0 ? 1 : 0;
  }

  // Turns a page's scores into weights.
  __device__ __forceinline__ void weigh(float (&scores)[32], float score_scale) {
    const float scale = score_scale * kLog2E;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float best = -INFINITY;
#pragma unroll
      for (int i = 0; i < 16; ++i) best = fmaxf(best, scores[i / 2 * 4 + h * 2 + i % 2]);
      best = lanes_max<4>(best) * scale;
      best = best > highest[h] + kMaxExcess ? best : highest[h];
      shrinks_[h] = fast_exp2(highest[h] - best);
      highest[h] = best;
      sums[h] *= shrinks_[h];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -highest[i / 2 % 2]));
      sums[i / 2 % 2] += scores[i];
    }
  }

  // Also brings what came before to their scale.
  __device__ __forceinline__ void take_weights(const float (&weights)[32]) {
    if (__any_sync(kAllLanes, shrinks_[0] != 1 || shrinks_[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) outputs[i] *= shrinks_[i / 2 % 2];
    }
    sums_to_operands(weights, weights_);
  }

  __device__ __forceinline__ void start_adding(SharedOperand values) {
    pin(weights_);
    pin(outputs);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) multiply<SumAlong::kColumns>(outputs, weights_[step], values.rows(step));
    commit_products();
  }

  __device__ __forceinline__ void finish_adding() {
    wait_products<0>();
    pin(outputs);
  }

  float outputs[kColumns / 2] = {};
  float highest[2] = {kNoScore, kNoScore};
  float sums[2] = {};  // the lane's share

 private:
  // A score may pass `highest` by this much, for a weight of 256, so that outputs seldom need to shrink.
  static constexpr float kMaxExcess = 8;

  float shrinks_[2];
  uint32_t weights_[4][4];
};

}  // namespace outrider::kernels::cuda
