// The small functions that the ops are defined with.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/ops.h"

namespace outrider::kernels::reference {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float silu(float x) { return x * sigmoid(x); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// GELU's tanh form is x * sigmoid(this).
inline float gelu_logit(float x) { return 1.5957691216F * (x + 0.044715F * x * x * x); }

inline float activate(Activation activation, float gate, float up) {
  switch (activation) {
    case Activation::kSilu:
      return silu(gate) * up;
    case Activation::kGelu:
      return gate * sigmoid(gelu_logit(gate)) * up;
    case Activation::kExactGelu:
      return gate * std::erfc(-gate / std::numbers::sqrt2_v<float>) / 2 * up;
    case Activation::kClampedSilu:
      break;
  }
  gate = std::min(gate, kGateLimit);
  return gate * sigmoid(kGateSharpness * gate) * (std::clamp(up, -kGateLimit, kGateLimit) + 1);
}

// Sixteen running sums lose less to rounding than one, and need not wait for each other.
inline float dot(const float* a, const float* b, int size) {
  constexpr int kSums = 16;
  std::array<float, kSums> sums{};
  int i = 0;
  for (; i + kSums <= size; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < size; ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

// y += factor * x.
inline void add_scaled(float* y, float factor, const float* x, int size) {
  for (int i = 0; i < size; ++i) y[i] += factor * x[i];
}

// y = N(x; weight). They may be the same.
inline void rms_norm(float* y, const float* x, const float* weight, int size, float epsilon) {
  const float factor = 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + epsilon);
  for (int i = 0; i < size; ++i) y[i] = weight[i] * (x[i] * factor);
}

// What follows a change to a row of the residual: its norm and its tap.
inline void finish_stream_row(const Stream& stream, ptrdiff_t row, int width) {
  const float* residual = stream.residual + row * width;
  rms_norm(static_cast<float*>(stream.normed.data) + row * width, residual, stream.norm_weight, width, stream.epsilon);
  if (stream.tap.data == nullptr) return;
  std::copy_n(residual, width, static_cast<float*>(stream.tap.data) + row * stream.tap_stride);
}

// Whether an op does more with what it brings than add it to the residual.
inline bool changes_branch(const Stream& stream) {
  return stream.gain != 1 || stream.branch_norm != nullptr || stream.scale != nullptr;
}

// Takes what an op brings into a row of the residual, and finishes it. If the stream replaces, `branch` may be that
// row.
inline void add_stream_row(const Stream& stream, ptrdiff_t row, int width, const float* branch) {
  float* residual = stream.residual + row * width;
  float factor = stream.gain;
  if (stream.branch_norm != nullptr) {
    factor /= std::sqrt(factor * factor * dot(branch, branch, width) / static_cast<float>(width) + stream.epsilon);
  }
  const float scale = stream.scale != nullptr ? *stream.scale : 1;
  for (int i = 0; i < width; ++i) {
    const float brought = branch[i] * factor * (stream.branch_norm != nullptr ? stream.branch_norm[i] : 1);
    residual[i] = ((stream.replaces ? 0 : residual[i]) + brought) * scale;
  }
  finish_stream_row(stream, row, width);
}

inline void softmax(std::span<float> values) {
  float largest = -INFINITY;
  for (const float value : values) largest = std::fmax(largest, value);
  double sum = 0;
  for (float& value : values) {
    value = std::exp(value - largest);
    sum += value;
  }
  for (float& value : values) value /= static_cast<float>(sum);
}

struct DeltaGates {
  float decay = 0;
  float beta = 0;
};

// A value head's gates, from one row of the op's input.
DeltaGates delta_gates(const DeltaNetOp& op, int head, const float* input);

struct ExpertChoice {
  int expert = 0;
  float weight = 0;
};

// One expert's part of `biases`, which may be null.
inline const float* expert_bias(const float* biases, ptrdiff_t expert, int num_values) {
  return biases != nullptr ? biases + expert * num_values : nullptr;
}

// Fills `choices` with the best experts, best first.
void choose_experts(std::span<const float> router_logits, std::span<ExpertChoice> choices);

}  // namespace outrider::kernels::reference
