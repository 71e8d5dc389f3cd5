// What the two delta-rule paths share: a head's stored state, and its inputs.
#pragma once

#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/step_plan.h"

namespace outrider::kernels::cuda {

inline constexpr int kDeltaHead = 128;
inline constexpr int kConvTaps = 4;
inline constexpr int kConvHistory = kConvTaps - 1;
inline constexpr int kDeltaThreads = 256;                   // hold one head's state
inline constexpr int kHeadChannels = 3 * kDeltaHead;        // its query, key and value
inline constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(kDeltaHead)

// What a draft did to the matrix: matrix = decay * matrix + updates * key'.
struct alignas(16) LoggedDraft {
  float key[kDeltaHead];
  float updates[kDeltaHead];
  float decay;
};

// The matrix is stored transposed, a row for each value, and dealt to threads as a product's sums are (warpgroup.cuh):
// [16][kDeltaThreads] float4. After it come [max_drafts] logged drafts, and then the convolution's last inputs followed
// by those drafts', [kConvHistory + max_drafts][kHeadChannels] halves. Each value head keeps its own copy of the inputs
// for its query and key, so no block reads what another writes.
inline constexpr int kDeltaMatrixBytes = kDeltaHead * kDeltaHead * sizeof(float);

__host__ __device__ constexpr int delta_head_bytes(int max_drafts) {
  return round_up<int>(kDeltaMatrixBytes + max_drafts * sizeof(LoggedDraft) +
                           (kConvHistory + max_drafts) * kHeadChannels * sizeof(__half),
                       256);
}

using DeltaMatrix = float[kDeltaHead / 2];

// Within 1e-5 of its value, small ones too, since they set how long a head remembers.
__device__ __forceinline__ float softplus(float x) {
  const float t = fast_exp(x);
  const float series = __fmul_rn(t, fmaf(t, fmaf(t, fmaf(t, -0.25F, 1.0F / 3), -0.5F), 1));
  const float logarithm = __logf(1 + t);
  return x > 20 ? x : t < 0.05F ? series : logarithm;
}

// One value head of one run.
class DeltaHead {
 public:
  __device__ __forceinline__ DeltaHead(const DeltaNetOp& op, const RunPlan& run, int head)
      : op_(op), run_(run), head_(head), key_head_(head % op.shape.num_key_heads) {}

  // `thread` counts through the kDeltaThreads that hold the matrix.
  __device__ __forceinline__ void load_matrix(DeltaMatrix& matrix, int thread) const {
    read_matrix(matrix, [&](int i) { return __ldcs(matrix_vectors() + thread + i); });
  }

  // `vector(i)` is the stored one that lies i after the thread's first.
  template <typename Vector>
  __device__ __forceinline__ void read_matrix(DeltaMatrix& matrix, Vector vector) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 v = run_.first_position == 0 ? float4{} : vector(i * kDeltaThreads);
      matrix[4 * i] = v.x;
      matrix[4 * i + 1] = v.y;
      matrix[4 * i + 2] = v.z;
      matrix[4 * i + 3] = v.w;
    }
  }

  __device__ __forceinline__ void store_matrix(const DeltaMatrix& matrix, int thread) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      __stcs(matrix_vectors() + thread + i * kDeltaThreads,
             float4{matrix[4 * i], matrix[4 * i + 1], matrix[4 * i + 2], matrix[4 * i + 3]});
    }
  }

  // The layer's channel for one of the head's own.
  __device__ __forceinline__ int channel(int own) const {
    const int part = own / kDeltaHead;
    return (part * op_.shape.num_key_heads + (part == 2 ? head_ : key_head_)) * kDeltaHead + own % kDeltaHead;
  }

  __device__ __forceinline__ LoggedDraft* log() const {
    return reinterpret_cast<LoggedDraft*>(state() + kDeltaMatrixBytes);
  }

  __device__ __forceinline__ __half* history(int index, int own) const {
    return reinterpret_cast<__half*>(log() + op_.shape.max_drafts) + index * kHeadChannels + own;
  }

  // One of the kConvHistory inputs before the run's first, for two channels from own channel `own` on.
  __device__ __forceinline__ uint32_t earlier_input(int index, int own) const {
    return run_.first_position == 0 ? 0 : load<uint32_t>(history(index + run_.num_accepted_drafts, own));
  }

  // The convolution's input for one of the run's tokens; those past its end repeat its last.
  __device__ __forceinline__ const __half* clamped_input(int token, int own) const {
    return input_row(min(token, run_.num_rows - 1)) + channel(own);
  }

  __device__ __forceinline__ bool has_history() const { return run_.first_position > 0; }

  // From own channel `own` on.
  __device__ __forceinline__ const float4* conv_taps(int own) const {
    return reinterpret_cast<const float4*>(op_.conv_weight) + channel(own);
  }

  __device__ __forceinline__ const __half* z(int token) const {
    return input_row(token) + op_.shape.conv_channels() + head_ * kDeltaHead;
  }

  __device__ __forceinline__ __half* output(int token) const {
    return static_cast<__half*>(op_.output.data) +
           static_cast<size_t>(run_.first_row + token) * op_.shape.output_width() + head_ * kDeltaHead;
  }

  // {rate, bias} of the decay.
  __device__ __forceinline__ float2 decay_weights() const { return {op_.decay_rate[head_], op_.decay_bias[head_]}; }

  // {log decay, beta}.
  __device__ __forceinline__ float2 gates(int token, float2 decay) const {
    const __half* alpha = input_row(token) + op_.shape.conv_channels() + op_.shape.output_width() + head_;
    const float x = __half2float(alpha[0]) + decay.y;
    const float beta = __half2float(alpha[op_.shape.num_value_heads]);
    return {decay.x * softplus(x), sigmoid(beta)};
  }

  __device__ __forceinline__ std::byte* state() const {
    return op_.states.base + run_.slot * op_.states.stride_bytes + head_ * delta_head_bytes(op_.shape.max_drafts);
  }

 private:
  __device__ __forceinline__ float4* matrix_vectors() const { return reinterpret_cast<float4*>(state()); }
  __device__ __forceinline__ const __half* input_row(int token) const {
    return static_cast<const __half*>(op_.input.data) +
           static_cast<size_t>(run_.first_row + token) * op_.shape.input_width();
  }

  const DeltaNetOp& op_;
  const RunPlan& run_;
  int head_;
  int key_head_;
};

// Oldest input first.
__device__ __forceinline__ float convolve(float4 taps, float first, float second, float third, float current) {
  return silu(fmaf(taps.w, current, fmaf(taps.z, third, fmaf(taps.y, second, taps.x * first))));
}

}  // namespace outrider::kernels::cuda
