// The delta rule for short runs, token by token: convolution, recurrence and gated norm. A block keeps one head's
// state in registers, and fetches it while the projection before it is still running.
//
// The state is read and written once a step, drafts or not: accepted drafts of the step before are folded in from their
// log, the state is stored after the last certain row, and the new drafts only go to the log.
#pragma once

#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/delta_state.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kDeltaWarps = kDeltaThreads / 32;

// The query and the key are not normalised in place.
struct TokenScales {
  float query;
  float key;
  float overlap;  // the query times the key
};

struct alignas(16) DeltaToken {
  float channels[kHeadChannels];  // the query, the key, and the value, which the output then replaces
  TokenScales scales;
  float decay;
  float beta;
};

union DeltaShared {
  LoggedDraft accepted[kMaxDrafts];
  DeltaToken tokens[kMaxShortRunRows];
};

// Which of the stored threads' shares of the matrix this thread holds. Neighbouring lanes get the same columns, since
// shared memory then serves both with one read.
__device__ __forceinline__ int held_share() { return threadIdx.x / 8 * 8 + threadIdx.x % 2 * 4 + threadIdx.x / 2 % 4; }
__device__ __forceinline__ int held_quarter() { return threadIdx.x / 2 % 4; }

// The thread's two rows of the matrix are this one and the one 8 further on.
__device__ __forceinline__ int first_value() { return threadIdx.x / 32 * 16 + held_share() % 32 / 4; }

// Over the four lanes that hold a row.
__device__ __forceinline__ float row_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 2);
  return value + __shfl_xor_sync(kAllLanes, value, 4);
}

// The thread's pair of columns number `i / 2` of a query or key; it belongs with entries 2i and 2i + 1 of the matrix.
__device__ __forceinline__ float2 column_pair(const float* vector, int i) {
  return load<float2>(vector + i / 2 * 8 + held_quarter() * 2);
}

// The one place where the state changes, so that a replayed draft gives the same bits as a plain step.
__device__ __forceinline__ void update_matrix(DeltaMatrix& matrix, const float* key, float2 updates, float decay) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const float2 k = column_pair(key, i);
    const float update = i % 2 == 0 ? updates.x : updates.y;
    matrix[2 * i] = __fmaf_rn(k.x, update, __fmul_rn(matrix[2 * i], decay));
    matrix[2 * i + 1] = __fmaf_rn(k.y, update, __fmul_rn(matrix[2 * i + 1], decay));
  }
}

__device__ __forceinline__ void fold_accepted(const DeltaHead& head, int num_drafts, DeltaShared& shared,
                                              DeltaMatrix& matrix) {
  const auto* source = reinterpret_cast<const uint4*>(head.log());
  for (int i = threadIdx.x; i < num_drafts * sizeof(LoggedDraft) / 16; i += kDeltaThreads) {
    vector_copy(shared_address(&shared) + i * 16, source + i);
  }
  wait_for_copies();
  sync_first_threads<kDeltaThreads>();
  for (int draft = 0; draft < num_drafts; ++draft) {
    const LoggedDraft& logged = shared.accepted[draft];
    update_matrix(matrix, logged.key, {logged.updates[first_value()], logged.updates[first_value() + 8]}, logged.decay);
  }
  sync_first_threads<kDeltaThreads>();
}

// Two of the head's channels.
class Convolution {
 public:
  __device__ __forceinline__ explicit Convolution(const DeltaHead& head)
      : head_(head),
        own_(min(threadIdx.x * 2, kHeadChannels - 2)),
        taps_{head.conv_taps(own_)[0], head.conv_taps(own_)[1]} {
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) history_[i] = head.earlier_input(i, own_);
  }

  // Tokens go in groups without a branch, so a few past the run's end may be written.
  template <int kMaxRows>
  __device__ __forceinline__ void run(const RunPlan& run, DeltaToken* tokens) {
    constexpr int kGroup = 4;
    uint32_t inputs[kMaxRows];
#pragma unroll
    for (int i = 0; i < kMaxRows; ++i) {
      inputs[i] = i < kGroup || run.num_rows > kGroup ? load<uint32_t>(head_.clamped_input(i, own_)) : 0;
    }
    // The history starts kConvHistory tokens before the first draft.
    const int num_certain = run.num_rows - run.num_drafts;
    __half* history = head_.history(kConvHistory - num_certain, own_);
    const auto keep = [&](int token, uint32_t input) {
      if (token >= num_certain - kConvHistory && token < run.num_rows) store(history + token * kHeadChannels, input);
    };
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) keep(i - kConvHistory, history_[i]);
#pragma unroll
    for (int i = 0; i < kMaxRows; ++i) {
      if (i % kGroup == 0 && i >= run.num_rows) break;
      push(inputs[i], tokens[i]);
      keep(i, inputs[i]);
    }
  }

 private:
  __device__ __forceinline__ void push(uint32_t input, DeltaToken& token) {
    const float2 u[kConvTaps] = {unpack_halves(history_[0]), unpack_halves(history_[1]), unpack_halves(history_[2]),
                                 unpack_halves(input)};
    const float2 y = {convolve(taps_[0], u[0].x, u[1].x, u[2].x, u[3].x),
                      convolve(taps_[1], u[0].y, u[1].y, u[2].y, u[3].y)};
    history_[0] = history_[1];
    history_[1] = history_[2];
    history_[2] = input;
    store(token.channels + own_, y);
  }

  const DeltaHead& head_;
  int own_;
  float4 taps_[2];
  uint32_t history_[kConvHistory];
};

// From here on every rounding is spelled out, so that the bits do not depend on the kernel that includes this.
__device__ __forceinline__ float warp_dot(float4 a, float4 b) {
  return lanes_sum(fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, __fmul_rn(a.x, b.x)))));
}

// By a warp.
__device__ __forceinline__ TokenScales measure(const DeltaToken& token, float epsilon) {
  const auto query = load<float4>(token.channels + threadIdx.x % 32 * 4);
  const auto key = load<float4>(token.channels + kDeltaHead + threadIdx.x % 32 * 4);
  return {__fmul_rn(rsqrtf(warp_dot(query, query) + epsilon), kQueryScale), rsqrtf(warp_dot(key, key) + epsilon),
          warp_dot(query, key)};
}

// Replaces the token's value by its output, and returns the updates of the thread's two rows. The output comes from the
// state before the update, which therefore need not be waited for.
__device__ __forceinline__ float2 respond(const DeltaMatrix& matrix, DeltaToken& token, const TokenScales& scales) {
  float* values = token.channels + 2 * kDeltaHead + first_value();
  float recalled[2] = {};
  float read[2] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const float2 q = column_pair(token.channels, i);
    const float2 k = column_pair(token.channels + kDeltaHead, i);
    recalled[i % 2] = fmaf(matrix[2 * i + 1], k.y, fmaf(matrix[2 * i], k.x, recalled[i % 2]));
    read[i % 2] = fmaf(matrix[2 * i + 1], q.y, fmaf(matrix[2 * i], q.x, read[i % 2]));
  }
  float updates[2];
  float outputs[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float error = fmaf(row_sum(recalled[h]), -__fmul_rn(scales.key, token.decay), values[8 * h]);
    updates[h] = __fmul_rn(error, __fmul_rn(token.beta, scales.key));
    outputs[h] = __fmul_rn(fmaf(updates[h], scales.overlap, __fmul_rn(row_sum(read[h]), token.decay)), scales.query);
  }
  __syncwarp();  // the values may now be overwritten
  if (held_quarter() < 2) values[held_quarter() * 8] = held_quarter() == 0 ? outputs[0] : outputs[1];
  return {updates[0], updates[1]};
}

// By a warp: measures the token, and logs its key and decay if it is a draft.
__device__ __forceinline__ void announce(DeltaToken& token, float epsilon, bool is_draft, LoggedDraft* log) {
  const int column = threadIdx.x % 32 * 4;
  if (is_draft) {
    store(log->key + column, load<float4>(token.channels + kDeltaHead + column));
    log->decay = token.decay;
  }
  token.scales = measure(token, epsilon);
}

__device__ __forceinline__ void recur(const RunPlan& run, const DeltaHead& head, DeltaMatrix& matrix,
                                      DeltaToken* tokens) {
  int draft = run.num_drafts - run.num_rows;
  float* logged = head.log()[draft].updates + first_value() + held_quarter() % 2 * 8;
#pragma unroll 1
  for (DeltaToken* token = tokens; draft < run.num_drafts; ++draft, ++token) {
    const float decay = token->decay;
    const float2 updates = respond(matrix, *token, token->scales);
    if (draft >= 0 && held_quarter() < 2) *logged = held_quarter() == 0 ? updates.x : updates.y;
    logged += sizeof(LoggedDraft) / sizeof(float);
    update_matrix(matrix, token->channels + kDeltaHead, updates, decay);
    if (draft == -1) head.store_matrix(matrix, held_share());
  }
}

// What multiplies a lane's four normalised outputs.
__device__ __forceinline__ float4 output_gates(uint2 z, float4 weights) {
  const float2 low = unpack_halves(z.x);
  const float2 high = unpack_halves(z.y);
  return {weights.x * silu(low.x), weights.y * silu(low.y), weights.z * silu(high.x), weights.w * silu(high.y)};
}

// By a warp.
__device__ __forceinline__ void write_output(const DeltaToken& token, float4 gates, float epsilon, __half* output) {
  const int column = threadIdx.x % 32 * 4;
  const auto o = load<float4>(token.channels + 2 * kDeltaHead + column);
  const float scale = rsqrtf(fmaf(warp_dot(o, o), 1.0F / kDeltaHead, epsilon));
  store(output + column, uint2{pack_halves(o.x * gates.x * scale, o.y * gates.y * scale),
                               pack_halves(o.z * gates.z * scale, o.w * gates.w * scale)});
}

// By a block's first kDeltaThreads threads, for a run of up to kMaxRows. `await_inputs` is called once all that is
// older has been asked for; from then on, only as many of the shared tokens are used as the run has. `on_output` is
// called once the outputs are written.
template <int kMaxRows, typename AwaitInputs, typename OnOutput>
__device__ __forceinline__ void decode_head(const DeltaNetOp& op, const RunPlan& run, const DeltaHead& head,
                                            DeltaMatrix& matrix, DeltaShared& shared, AwaitInputs await_inputs,
                                            OnOutput on_output) {
  constexpr int kWarpTokens = ceil_div(kMaxRows, kDeltaWarps);
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const auto for_own_tokens = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      if (warp + i * kDeltaWarps < run.num_rows) visit(i, warp + i * kDeltaWarps);
    }
  };

  Convolution convolution(head);
  const float2 decay_weights = head.decay_weights();
  const auto norm_weights = load<float4>(op.norm_weight + lane * 4);
  if (run.first_position > 0 && run.num_accepted_drafts > 0)
    fold_accepted(head, run.num_accepted_drafts, shared, matrix);
  await_inputs();

  uint2 z[kWarpTokens] = {};
  for_own_tokens([&](int i, int token) { z[i] = load<uint2>(head.z(token) + lane * 4); });
  if (threadIdx.x < kHeadChannels / 2) {
    convolution.run<kMaxRows>(run, shared.tokens);
  } else if (warp == kDeltaWarps - 1 && lane < run.num_rows) {
    const float2 gates = head.gates(lane, decay_weights);
    shared.tokens[lane].decay = fast_exp(gates.x);
    shared.tokens[lane].beta = gates.y;
  }
  sync_first_threads<kDeltaThreads>();

  const auto write_outputs = [&] {
    sync_first_threads<kDeltaThreads>();
    for_own_tokens([&](int i, int token) {
      write_output(shared.tokens[token], output_gates(z[i], norm_weights), op.epsilon, head.output(token));
    });
    on_output();
  };
  if constexpr (kMaxRows == 1) {
    // Every warp measures the token among its products, and the update comes after the output.
    DeltaToken& token = shared.tokens[0];
    const float2 updates = respond(matrix, token, measure(token, op.epsilon));
    write_outputs();
    update_matrix(matrix, token.channels + kDeltaHead, updates, token.decay);
    head.store_matrix(matrix, held_share());
  } else {
    for_own_tokens([&](int /*i*/, int token) {
      const int draft = token - (run.num_rows - run.num_drafts);
      announce(shared.tokens[token], op.epsilon, draft >= 0, head.log() + draft);
    });
    sync_first_threads<kDeltaThreads>();
    recur(run, head, matrix, shared.tokens);
    write_outputs();
  }
}

}  // namespace outrider::kernels::cuda
