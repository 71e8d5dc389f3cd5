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

struct alignas(16) DeltaToken {
  float channels[kHeadChannels];  // the query, the key, and the value, which the output then replaces
  float squares[4];               // of each half of the query and of the key
  float decay;
  float beta;
};

union DeltaShared {
  LoggedDraft accepted[kMaxDrafts];
  DeltaToken tokens[kMaxShortRunRows];
};

// The thread's two rows of the matrix are this one and the one 8 further on.
__device__ __forceinline__ int first_value() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// The thread's pair of columns number `i / 2` of a query or key; it belongs with entries 2i and 2i + 1 of the matrix.
__device__ __forceinline__ float2 column_pair(const float* vector, int i) {
  return load<float2>(vector + i / 2 * 8 + threadIdx.x % 4 * 2);
}

// The one place where the state changes, so that a replayed draft gives the same bits as a plain step.
__device__ __forceinline__ void update_pair(DeltaMatrix& matrix, int i, const float* key, const float (&updates)[2],
                                            float decay) {
  const float2 k = column_pair(key, i);
  matrix[2 * i] = __fmaf_rn(k.x, updates[i % 2], __fmul_rn(matrix[2 * i], decay));
  matrix[2 * i + 1] = __fmaf_rn(k.y, updates[i % 2], __fmul_rn(matrix[2 * i + 1], decay));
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
    const float updates[2] = {logged.updates[first_value()], logged.updates[first_value() + 8]};
#pragma unroll
    for (int i = 0; i < 32; ++i) update_pair(matrix, i, logged.key, updates, logged.decay);
  }
  sync_first_threads<kDeltaThreads>();
}

// Two of the head's channels.
class Convolution {
 public:
  __device__ __forceinline__ explicit Convolution(const DeltaHead& head)
      : head_(head),
        own_(min(threadIdx.x * 2, kHeadChannels - 2)),
        taps_{head.conv_taps(own_), head.conv_taps(own_ + 1)} {
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) history_[i] = head.conv_input<uint32_t>(i - kConvHistory, own_);
  }

  __device__ __forceinline__ void run(const RunPlan& run, DeltaToken* tokens) {
    constexpr int kBatch = 4;  // loads in flight
    const int num_certain = run.num_rows - run.num_drafts;
    for (int first = 0; first < run.num_rows; first += kBatch) {
      uint32_t inputs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) inputs[i] = head_.conv_input<uint32_t>(first + i, own_);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + i;
        if (token >= run.num_rows) break;
        push(inputs[i], tokens[token]);
        if (token >= num_certain) store(head_.history(kConvHistory + token - num_certain, own_), inputs[i]);
        if (token != num_certain - 1) continue;
#pragma unroll
        for (int j = 0; j < kConvHistory; ++j) store(head_.history(j, own_), history_[j]);
      }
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
    const float squares = lanes_sum(__fmaf_rn(y.x, y.x, __fmul_rn(y.y, y.y)));
    if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < 4) token.squares[threadIdx.x / 32] = squares;
  }

  const DeltaHead& head_;
  int own_;
  float4 taps_[2];
  uint32_t history_[kConvHistory];
};

// `log` is null unless the token is a draft.
__device__ __forceinline__ void recur(DeltaMatrix& matrix, DeltaToken& token, float epsilon, LoggedDraft* log) {
  const float query_scale = rsqrtf(token.squares[0] + token.squares[1] + epsilon) * kQueryScale;
  const float key_scale = rsqrtf(token.squares[2] + token.squares[3] + epsilon);
  const float decay = token.decay;
  const float* query = token.channels;
  const float* key = query + kDeltaHead;
  float* values = token.channels + 2 * kDeltaHead + first_value();

  float2 recalled[2] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const float2 k = column_pair(key, i);
    recalled[i % 2] = {fmaf(matrix[2 * i], k.x, recalled[i % 2].x), fmaf(matrix[2 * i + 1], k.y, recalled[i % 2].y)};
  }
  float updates[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float predicted = lanes_sum<4>(recalled[h].x + recalled[h].y) * key_scale * decay;
    updates[h] = token.beta * (values[8 * h] - predicted) * key_scale;
  }
  __syncwarp();  // the values may now be overwritten

  float2 read[2] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    update_pair(matrix, i, key, updates, decay);
    const float2 q = column_pair(query, i);
    read[i % 2] = {fmaf(matrix[2 * i], q.x, read[i % 2].x), fmaf(matrix[2 * i + 1], q.y, read[i % 2].y)};
  }
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float output = lanes_sum<4>(read[h].x + read[h].y) * query_scale;
    if (threadIdx.x % 4 != h) continue;
    values[8 * h] = output;
    if (log != nullptr) log->updates[first_value() + 8 * h] = updates[h];
  }
  if (log != nullptr && threadIdx.x < kDeltaHead) log->key[threadIdx.x] = key[threadIdx.x];
  if (log != nullptr && threadIdx.x == 0) log->decay = decay;
}

// By a block's first kDeltaThreads threads. `await_inputs` is called once all that is older has been asked for; from
// then on, only as many of the shared tokens are used as the run has. `on_output` is called once the outputs are
// written.
template <typename AwaitInputs, typename OnOutput>
__device__ __forceinline__ void decode_head(const DeltaNetOp& op, const RunPlan& run, const DeltaHead& head,
                                            DeltaMatrix& matrix, DeltaShared& shared, AwaitInputs await_inputs,
                                            OnOutput on_output) {
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;

  Convolution convolution(head);
  const float2 decay_weights = head.decay_weights();
  const auto norm_weights = load<float4>(op.norm_weight + lane * 4);
  if (run.first_position > 0 && run.num_accepted_drafts > 0)
    fold_accepted(head, run.num_accepted_drafts, shared, matrix);
  await_inputs();

  const auto load_z = [&](int token) { return token < run.num_rows ? load<uint2>(head.z(token) + lane * 4) : uint2{}; };
  uint2 z = load_z(warp);
  if (threadIdx.x < kHeadChannels / 2) {
    convolution.run(run, shared.tokens);
  } else if (warp == kDeltaWarps - 1 && lane < run.num_rows) {
    const float2 gates = head.gates(lane, decay_weights);
    shared.tokens[lane].decay = expf(gates.x);
    shared.tokens[lane].beta = gates.y;
  }
  sync_first_threads<kDeltaThreads>();

#pragma unroll 1
  for (int token = 0; token < run.num_rows; ++token) {
    const int draft = token - (run.num_rows - run.num_drafts);
    recur(matrix, shared.tokens[token], op.epsilon, draft >= 0 ? head.log() + draft : nullptr);
    if (draft == -1 && run.num_drafts > 0) head.store_matrix(matrix, threadIdx.x);
  }
  sync_first_threads<kDeltaThreads>();

#pragma unroll 1
  for (int token = warp; token < run.num_rows; token += kDeltaWarps, z = load_z(token)) {
    const auto o = load<float4>(shared.tokens[token].channels + 2 * kDeltaHead + lane * 4);
    const float scale = rsqrtf(lanes_sum(o.x * o.x + o.y * o.y + o.z * o.z + o.w * o.w) / kDeltaHead + op.epsilon);
    const float2 low = unpack_halves(z.x);
    const float2 high = unpack_halves(z.y);
    store(head.output(token) + lane * 4,
          uint2{pack_halves(o.x * scale * norm_weights.x * silu(low.x), o.y * scale * norm_weights.y * silu(low.y)),
                pack_halves(o.z * scale * norm_weights.z * silu(high.x), o.w * scale * norm_weights.w * silu(high.y))});
  }
  on_output();
  if (run.num_drafts == 0) head.store_matrix(matrix, threadIdx.x);
}

}  // namespace outrider::kernels::cuda
