// kernels::Activation. No product is left for the compiler to fuse with a sum, so every kernel gets the same bits.
#pragma once

#include "kernels/cuda/device/math.cuh"
#include "kernels/matrix.h"

namespace outrider::kernels::cuda {

// All but the exact GELU are gate * sigmoid(a cubic in the gate) * (up + a constant), which needs no branch.
class Gating {
 public:
  __device__ __forceinline__ explicit Gating(Activation activation)
      : is_clamped_(activation == Activation::kClampedSilu), is_gelu_(activation == Activation::kGelu) {}

  __device__ __forceinline__ float operator()(float gate, float up) const {
    constexpr float kGeluLinear = 1.5957691216F;  // 2 * sqrt(2 / pi)
    constexpr float kGeluCubic = 0.044715F * kGeluLinear;
    if (is_clamped_) {
      gate = fminf(gate, kGateLimit);
      up = __fadd_rn(fminf(fmaxf(up, -kGateLimit), kGateLimit), 1);
    }
    const float slope = is_gelu_ ? fmaf(gate * gate, kGeluCubic, kGeluLinear) : is_clamped_ ? kGateSharpness : 1;
    return gate * sigmoid(gate * slope) * up;
  }

 private:
  bool is_clamped_;
  bool is_gelu_;
};

}  // namespace outrider::kernels::cuda
