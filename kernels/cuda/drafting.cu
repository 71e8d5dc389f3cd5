// The ops that only drafters use. Drafts stay on the device, where the next pass and the verification read them.
#include <algorithm>

#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/drawing.cuh"
#include "kernels/cuda/device/embedding.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;

// ---- Hidden rows ----

__device__ uint4* remembered_row(const HiddenRows& hidden, int slot, int position) {
  return reinterpret_cast<uint4*>(hidden.memory.base + slot * hidden.memory.stride_bytes) +
         position % kInvariantRows * (hidden.width / 8);
}

__device__ uint4* row_of(Activations rows, int row, int width) {
  return static_cast<uint4*>(rows.data) + static_cast<size_t>(row) * (width / 8);
}

struct PairParams {
  PairOp op;
  StepPlan plan;
};

__global__ void __launch_bounds__(kThreads) pair_kernel(const PairParams p, uint64_t* stamp) {
  __shared__ float scratch[kWarps];
  let_next_kernel_start();
  const HiddenRows& hidden = p.op.hidden;
  const int row = blockIdx.x;
  const uint4* previous = nullptr;
  if (row < p.plan.counts->num_rows && p.plan.rows[row].position > 0) {
    const RowPlan planned = p.plan.rows[row];
    const bool starts_run = row == 0 || p.plan.rows[row - 1].slot != planned.slot;
    previous = starts_run ? remembered_row(hidden, planned.slot, planned.position - 1)
                          : row_of(hidden.rows, row - 1, hidden.width);
  }
  wait_for_inputs(stamp);

  const int num_vectors = hidden.width / 8;
  uint4* output = row_of(p.op.output, row, 2 * hidden.width);
  float values[8];
  float squares = 0;
  for (int i = threadIdx.x; i < num_vectors; i += kThreads) {
    unpack_vector(previous == nullptr ? uint4{} : previous[i], values);
    output[i] = row_of(p.op.embedded, row, hidden.width)[i];
    squares += sum_of_squares(values);
  }
  const float scale = rsqrtf(block_sum(squares, scratch) / hidden.width + p.op.epsilon);
  for (int i = threadIdx.x; i < num_vectors; i += kThreads) {
    unpack_vector(previous == nullptr ? uint4{} : previous[i], values);
    if (p.op.norm_weight != nullptr) {
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] *= scale * p.op.norm_weight[i * 8 + c];
    }
    output[num_vectors + i] = pack_vector(values);
  }
}

struct RememberParams {
  HiddenRows hidden;
  StepPlan plan;
};

__global__ void __launch_bounds__(kThreads) remember_kernel(const RememberParams p, uint64_t* stamp) {
  let_next_kernel_start();
  const int row = blockIdx.x;
  const int num_rows = p.plan.counts->num_rows;
  const RowPlan planned = row < num_rows ? p.plan.rows[row] : RowPlan{};
  const bool is_kept =
      row < num_rows && (row + kInvariantRows >= num_rows || p.plan.rows[row + kInvariantRows].slot != planned.slot);
  wait_for_inputs(stamp);
  for (int i = threadIdx.x; is_kept && i < p.hidden.width / 8; i += kThreads) {
    remembered_row(p.hidden, planned.slot, planned.position)[i] = row_of(p.hidden.rows, row, p.hidden.width)[i];
  }
}

// ---- Choosing drafts: a block for each run ----

struct Scratch {
  __half* hidden;       // [runs][drafts][width]
  __half* markov_rows;  // [runs][rank]
  RankKey* slice_best;  // [runs][kNumSlices]
};

Scratch carve(const StepLimits& limits, Carver& carver) {
  const size_t num_runs = limits.max_runs;
  return {carver.take<__half>(gather_scratch_bytes(limits) / sizeof(__half)),
          carver.take<__half>(num_runs * limits.max_matrix_inputs), carver.take<RankKey>(num_runs * kNumSlices)};
}

struct DraftParams {
  DraftOp op;  // its matrices are host objects
  StepPlan plan;
  Scratch scratch;
  PackedSegment markov_in;
  TokenId* slot_tokens;
  Draft* drafts;
  int width;
  int rank;
  int vocab_size;  // the head's
  int draft;       // from 0 to op.num_drafts

  __device__ bool is_live() const { return blockIdx.x < plan.counts->num_short_runs; }
  __device__ size_t row() const { return blockIdx.x * op.num_drafts + draft; }
  __device__ const float* logits() const { return op.logits + row() * vocab_size; }
  __device__ __half* markov_row() const { return scratch.markov_rows + blockIdx.x * rank; }
  __device__ RankKey* slice_best() const { return scratch.slice_best + blockIdx.x * kNumSlices; }
};

__global__ void __launch_bounds__(kThreads) markov_kernel(const DraftParams p, uint64_t* stamp) {
  let_next_kernel_start();
  const bool is_live = p.is_live();
  const RowPlan first = is_live ? p.plan.rows[p.plan.short_runs[blockIdx.x].first_row] : RowPlan{};
  wait_for_inputs(stamp);
  if (!is_live) return;
  const TokenId previous = p.draft == 0 ? resolve_token(first, p.slot_tokens)
                                        : p.slot_tokens[first.slot * kSlotTokens + p.op.first_index + p.draft - 1];
  look_up_row(p.markov_in, previous, p.rank, threadIdx.x / 32, kWarps,
              [&](int column, float2 values) { store(p.markov_row() + column, pack_halves(values.x, values.y)); });
}

__global__ void __launch_bounds__(kSliceThreads) slice_kernel(const DraftParams p, uint64_t* stamp) {
  let_next_kernel_start();
  const bool is_live = p.is_live();
  wait_for_inputs(stamp);
  if (is_live) find_slice_best(p.logits(), p.vocab_size, p.slice_best());
}

__device__ float predicted_confidence(const DraftParams& p, float bias) {
  __shared__ float scratch[kRankThreads / 32];
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < p.width + p.rank; i += kRankThreads) {
    const __half input = i < p.width ? p.scratch.hidden[p.row() * p.width + i] : p.markov_row()[i - p.width];
    sum = fmaf(p.op.confidence_weight[i], __half2float(input), sum);
  }
  return sigmoid(block_sum(sum, scratch) + bias);
}

__device__ float softmax_confidence(const DraftParams& p, const RowRanker& ranker, int chosen) {
  const int count = min(kConfidenceTokens, p.vocab_size);
  const RankKey* ranked = ranker.rank_best(count);
  const float total = lanes_sum(threadIdx.x % 32 < count ? ranker.relative_mass(ranked[threadIdx.x % 32]) : 0);
  return fminf(1, ranker.relative_mass(rank_key(p.logits()[chosen], chosen)) / total);
}

__global__ void __launch_bounds__(kRankThreads) choose_kernel(const DraftParams p, uint64_t* stamp) {
  extern __shared__ __align__(16) std::byte rank_shared[];
  __shared__ __align__(8) std::byte settings_bytes[sizeof(SampleSettings)];
  let_next_kernel_start();
  const bool is_live = p.is_live();
  const int index = p.op.first_index + p.draft;
  auto& settings = *reinterpret_cast<SampleSettings*>(settings_bytes);
  if (is_live && threadIdx.x == 0) {
    settings = p.plan.draft_sampling[blockIdx.x];
    settings.draw += index - 1;
    settings.slot = p.plan.short_runs[blockIdx.x].slot;
  }
  if (p.op.confidence_weight != nullptr && threadIdx.x / 32 == 1) {
    prefetch_together(reinterpret_cast<const std::byte*>(p.op.confidence_weight), (p.width + p.rank) * sizeof(float),
                      threadIdx.x % 32);
  }
  const float bias = p.op.confidence_bias == nullptr ? 0 : *p.op.confidence_bias;
  wait_for_inputs(stamp);
  if (!is_live) return;

  const RowRanker ranker(p.logits(), p.vocab_size, p.slice_best(), *reinterpret_cast<RankShared*>(rank_shared));
  const int chosen = draw(ranker, p.vocab_size, settings, p.op.token_ids);
  const float confidence =
      p.op.confidence_weight != nullptr ? predicted_confidence(p, bias) : softmax_confidence(p, ranker, chosen);
  if (threadIdx.x > 0) return;
  const TokenId token = p.op.token_ids == nullptr ? chosen : p.op.token_ids[chosen];
  p.slot_tokens[settings.slot * kSlotTokens + index] = token;
  p.drafts[settings.slot * kMaxDrafts + index - 1] = {token, confidence};
}

}  // namespace

void launch_pair(StepContext& step, const PairOp& op) {
  step.queue->launch("pair with previous", pair_kernel, {static_cast<unsigned>(step.sizes.num_rows), kThreads},
                     PairParams{op, step.plan});
}

void launch_remember(StepContext& step, const HiddenRows& hidden) {
  step.queue->launch("remember", remember_kernel, {static_cast<unsigned>(step.sizes.num_rows), kThreads},
                     RememberParams{hidden, step.plan});
}

size_t draft_scratch_bytes(const StepLimits& limits) {
  Carver carver;
  carve(limits, carver);
  return carver.used_bytes();
}

void launch_draft(StepContext& step, const DraftOp& op, Draft* drafts) {
  Queue& queue = *step.queue;
  Carver carver(step.scratch);
  DraftParams params{.op = op,
                     .plan = step.plan,
                     .scratch = carve(step.limits, carver),
                     .slot_tokens = step.slot_tokens,
                     .drafts = drafts,
                     .width = op.head->spec().num_inputs,
                     .vocab_size = op.head->spec().num_outputs()};
  if (op.markov_in != nullptr) {
    params.markov_in = packed(*op.markov_in).segments()[0].packed;
    params.rank = op.markov_in->spec().num_inputs;
  }
  // The bound on runs is rounded up, but the real ones fit the logits.
  const unsigned num_runs = std::min(step.sizes.num_short_runs, step.limits.max_outputs / op.num_drafts);
  const int num_rows = static_cast<int>(num_runs) * op.num_drafts;

  launch_gather(step, op.hidden, params.width, num_rows, {op.first_row, op.num_drafts}, params.scratch.hidden);
  launch_product(step, *op.head, nullptr, params.scratch.hidden, num_rows,
                 {op.logits, params.vocab_size, Epilogue::kStoreFloat});
  for (; params.draft < op.num_drafts; ++params.draft) {
    if (op.markov_in != nullptr) {
      queue.launch("draft look up", markov_kernel, {num_runs, kThreads}, params);
      launch_product(
          step, *op.markov_out, nullptr, params.scratch.markov_rows, static_cast<int>(num_runs),
          {op.logits, op.num_drafts * params.vocab_size, Epilogue::kAddFloat, params.draft * params.vocab_size});
    }
    queue.launch("draft slices", slice_kernel, {dim3(num_runs, kSliceStride / kSliceThreads), kSliceThreads}, params);
    queue.launch("draft choose", choose_kernel, {num_runs, kRankThreads, sizeof(RankShared)}, params);
  }
}

}  // namespace outrider::kernels::cuda
