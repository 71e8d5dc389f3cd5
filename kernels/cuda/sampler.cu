#include "kernels/cuda/sampler.h"

#include <algorithm>

#include "kernels/cuda/device/drawing.cuh"

namespace outrider::kernels::cuda {

struct Sampler::Row {
  SampleSettings settings;
  int first_adjustment;
  int num_adjustments;
  bool has_mask;
};

struct Sampler::Result {
  TokenLogprob chosen;
  bool stands;
  TokenLogprob top[kMaxTopLogprobs];
};

namespace {

constexpr int kThreads = 256;

// Room for a long penalty window in every row, or for one row that adjusts every token. A step with more goes in turns.
size_t max_adjustments(const StepLimits& limits) {
  return std::max<size_t>(limits.vocab_size, size_t{1024} * limits.max_outputs);
}

struct Choice {
  TokenId token;
  int slot;
  int draft_index;
};

struct Scratch {
  float* raw_logits;    // [outputs][vocabulary]: a copy for log-probabilities, when the logits are adjusted
  RankKey* slice_best;  // [outputs][kNumSlices]
  Choice* choices;      // [outputs]
};

Scratch carve(const StepLimits& limits, Carver& carver) {
  const size_t num_rows = limits.max_outputs;
  return {carver.take<float>(num_rows * limits.vocab_size), carver.take<RankKey>(num_rows * kNumSlices),
          carver.take<Choice>(num_rows)};
}

struct Params {
  float* logits;
  RankKey* slice_best;
  Choice* choices;
  StepPlan plan;
  const Sampler::Row* rows;
  Sampler::Result* results;
  const TokenAdjustment* adjustments;
  const uint32_t* masks;  // [outputs][mask_words]
  TokenId* slot_tokens;
  int vocab_size;
  int first_row;

  __device__ int row() const { return first_row + blockIdx.x; }
  __device__ float* row_logits() const { return logits + static_cast<size_t>(row()) * vocab_size; }
};

// One read across the bus for the whole block.
__device__ __forceinline__ const Sampler::Row& fetch_row(const Params& p) {
  __shared__ __align__(8) uint32_t words[sizeof(Sampler::Row) / 4];
  if (threadIdx.x < sizeof(words) / 4)
    words[threadIdx.x] = reinterpret_cast<const uint32_t*>(p.rows + p.row())[threadIdx.x];
  __syncthreads();
  return *reinterpret_cast<const Sampler::Row*>(words);
}

__device__ void adjust(float& logit, float bias, int count, const SampleSettings& settings) {
  float value = logit + bias;
  if (count > 0) {
    value = value > 0 ? value / settings.repeat_penalty : value * settings.repeat_penalty;
    value -= __fmul_rn(count, settings.frequency_penalty) + settings.presence_penalty;
  }
  logit = value;
}

__global__ void __launch_bounds__(kThreads) adjust_kernel(const Params p, uint64_t* stamp) {
  let_next_kernel_start();
  const Sampler::Row& row = fetch_row(p);
  const TokenAdjustment* adjustments = p.adjustments + row.first_adjustment;
  TokenAdjustment entry = threadIdx.x < row.num_adjustments ? adjustments[threadIdx.x] : TokenAdjustment{};
  wait_for_inputs(stamp);
  // The slot's tokens that the host could not count, as a bit for each.
  const SampleSettings& settings = row.settings;
  const uint32_t pending = ((1U << settings.num_counted_drafts) - 1)
                               << (settings.draft_index + 1 - settings.num_counted_drafts) |
                           (settings.count_last_sampled ? 1U : 0U);
  __shared__ TokenId tokens[kSlotTokens];
  __shared__ uint32_t unlisted;
  if (threadIdx.x < kSlotTokens) tokens[threadIdx.x] = p.slot_tokens[settings.slot * kSlotTokens + threadIdx.x];
  if (threadIdx.x == 0) unlisted = pending;
  __syncthreads();
  const auto occurrences = [&](TokenId token) {
    uint32_t found = 0;
    for (uint32_t rest = pending; rest != 0; rest &= rest - 1)
      found |= tokens[__ffs(rest) - 1] == token ? rest & -rest : 0;
    return found;
  };

  for (int i = threadIdx.x; i < row.num_adjustments; i += kThreads) {
    if (i >= kThreads) entry = adjustments[i];
    const uint32_t found = occurrences(entry.token);
    if (found != 0) atomicAnd(&unlisted, ~found);
    adjust(p.row_logits()[entry.token], entry.bias, entry.count + __popc(found), settings);
  }
  __syncthreads();
  if (threadIdx.x >= kSlotTokens || (unlisted >> threadIdx.x & 1) == 0) return;
  const uint32_t found = occurrences(tokens[threadIdx.x]);
  if (__ffs(found) - 1 == threadIdx.x) adjust(p.row_logits()[tokens[threadIdx.x]], 0, __popc(found), settings);
}

// A thread fetches one word of the mask, and its warp then writes that word's tokens side by side.
__global__ void __launch_bounds__(kThreads) mask_kernel(const Params p, uint64_t* stamp) {
  let_next_kernel_start();
  const int num_words = mask_words(p.vocab_size);
  const int word = blockIdx.y * kThreads + threadIdx.x;
  const bool has_mask = fetch_row(p).has_mask;
  const uint32_t own_bits = has_mask && word < num_words ? p.masks[p.row() * num_words + word] : ~0U;
  wait_for_inputs(stamp);
  const int lane = threadIdx.x % 32;
  for (int i = 0; has_mask && i < 32; ++i) {
    const uint32_t bits = __shfl_sync(kAllLanes, own_bits, i);
    const int token = (word - lane + i) * 32 + lane;
    if (token < p.vocab_size && (bits >> lane & 1) == 0) p.row_logits()[token] = -INFINITY;
  }
}

__global__ void __launch_bounds__(kSliceThreads) slice_kernel(const Params p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  find_slice_best(p.row_logits(), p.vocab_size, p.slice_best + p.row() * kNumSlices);
}

__global__ void __launch_bounds__(kRankThreads) choose_kernel(const Params p, uint64_t* stamp) {
  extern __shared__ __align__(16) std::byte rank_shared[];
  let_next_kernel_start();
  const SampleSettings& settings = fetch_row(p).settings;
  wait_for_inputs(stamp);
  const RowRanker ranker(p.row_logits(), p.vocab_size, p.slice_best + p.row() * kNumSlices,
                         *reinterpret_cast<RankShared*>(rank_shared));
  const bool is_scored = settings.scored_token >= 0;
  const TokenId token = is_scored ? settings.scored_token : draw(ranker, p.vocab_size, settings, nullptr);
  if (threadIdx.x > 0) return;
  p.choices[p.row()] = {token, settings.slot, settings.draft_index};
  if (settings.draft_index == 0 && !is_scored) p.slot_tokens[settings.slot * kSlotTokens] = token;
  p.results[p.row()].chosen = {token, 0};
  p.results[p.row()].stands = settings.draft_index == 0;
}

// The block of each sequence's first row follows its drafts for as long as they were what was chosen.
__global__ void accept_kernel(const Params p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  if (p.choices[blockIdx.x].draft_index != 0) return;
  const int row = blockIdx.x + 1 + threadIdx.x;
  const Choice choice = row < gridDim.x ? p.choices[row] : Choice{};
  const bool agrees = choice.draft_index != 0 &&
                      p.choices[row - 1].token == resolve_token(p.plan.rows[p.plan.output_rows[row]], p.slot_tokens);
  const int num_accepted = __ffs(~__ballot_sync(kAllLanes, agrees)) - 1;
  if (threadIdx.x < num_accepted) p.results[row].stands = true;
  if (threadIdx.x + 1 == num_accepted) p.slot_tokens[choice.slot * kSlotTokens] = choice.token;
}

__global__ void __launch_bounds__(kRankThreads) logprobs_kernel(const Params p, uint64_t* stamp) {
  extern __shared__ __align__(16) std::byte rank_shared[];
  let_next_kernel_start();
  const SampleSettings& settings = fetch_row(p).settings;
  wait_for_inputs(stamp);
  if (settings.num_top_logprobs < 0) return;
  const RowRanker ranker(p.row_logits(), p.vocab_size, p.slice_best + p.row() * kNumSlices,
                         *reinterpret_cast<RankShared*>(rank_shared));
  const float log_total = logf(ranker.mass_from(0));
  const auto logprob = [&](RankKey key) {
    return (key >> 32 == ranker.best() >> 32 ? 0 : key_logit(key) - key_logit(ranker.best())) - log_total;
  };
  Sampler::Result& result = p.results[p.row()];
  if (threadIdx.x == 0) {
    const TokenId chosen = p.choices[p.row()].token;
    result.chosen.logprob = logprob(rank_key(p.row_logits()[chosen], chosen));
  }
  const int count = min(settings.num_top_logprobs, p.vocab_size);
  if (count == 0) return;
  const RankKey* ranked = ranker.rank_best(count);
  if (threadIdx.x < count) result.top[threadIdx.x] = {key_token(ranked[threadIdx.x]), logprob(ranked[threadIdx.x])};
}

}  // namespace

size_t Sampler::scratch_bytes(const StepLimits& limits) {
  Carver carver;
  carve(limits, carver);
  return carver.used_bytes();
}

Sampler::Mailbox Sampler::carve_mailbox(const StepLimits& limits, Carver& carver) {
  return {carver.take<Row>(limits.max_outputs), carver.take<Result>(limits.max_outputs),
          carver.take<TokenAdjustment>(max_adjustments(limits)),
          carver.take<uint32_t>(static_cast<size_t>(limits.max_outputs) * mask_words(limits.vocab_size))};
}

size_t Sampler::staging_bytes(const StepLimits& limits) {
  Carver carver;
  carve_mailbox(limits, carver);
  return kMaxQueuedSteps * carver.used_bytes();
}

Sampler::Sampler(const StepLimits& limits) : pinned_(make_pinned(std::max<size_t>(1, staging_bytes(limits)))) {
  Carver carver(pinned_.get());
  for (Mailbox& mailbox : mailboxes_) {
    mailbox = carve_mailbox(limits, carver);
    mailbox.done = make_event();
  }
}

void Sampler::launch(StepContext& step, float* logits, std::span<const SampleRequest> requests) {
  if (num_launched_ - num_collected_ == kMaxQueuedSteps) throw BackendError("too many steps are queued");
  if (std::ssize(requests) > step.limits.max_outputs) throw BackendError("a step samples more rows than it may have");
  Mailbox& mailbox = mailboxes_[num_launched_ % kMaxQueuedSteps];
  mailbox.num_rows = requests.size();
  Queue& queue = *step.queue;
  Carver carver(step.scratch);
  const Scratch scratch = carve(step.limits, carver);
  const int vocab_size = step.limits.vocab_size;
  Params params{
      logits,        scratch.slice_best, scratch.choices, step.plan, mailbox.rows, mailbox.results, mailbox.adjustments,
      mailbox.masks, step.slot_tokens,   vocab_size,      0};

  const bool wants_logprobs =
      std::ranges::any_of(requests, [](const SampleRequest& r) { return r.settings.num_top_logprobs >= 0; });
  const bool adjusts = std::ranges::any_of(requests, [](const SampleRequest& r) {
    return !r.adjustments.empty() || r.settings.count_last_sampled || r.settings.num_counted_drafts > 0;
  });
  const bool masks = std::ranges::any_of(requests, [](const SampleRequest& r) { return !r.allowed.empty(); });
  const bool keeps_raw_logits = wants_logprobs && (adjusts || masks);
  if (keeps_raw_logits) {
    queue.fence();
    check(cudaMemcpyAsync(scratch.raw_logits, logits, requests.size() * vocab_size * sizeof(float),
                          cudaMemcpyDeviceToDevice, queue.stream()),
          "copying logits");
  }

  const auto num_rows = static_cast<unsigned>(requests.size());
  const auto num_words = static_cast<unsigned>(mask_words(vocab_size));
  for (unsigned row = 0; row < num_rows;) {
    if (row > 0) queue.synchronize();  // the previous turn's adjustments are about to be overwritten
    Params turn = params;
    turn.first_row = static_cast<int>(row);
    for (size_t used = 0; row < num_rows; ++row) {
      const std::vector<TokenAdjustment>& adjustments = requests[row].adjustments;
      if (std::ssize(adjustments) > vocab_size) throw BackendError("a row adjusts more tokens than there are");
      const std::vector<uint32_t>& allowed = requests[row].allowed;
      if (!allowed.empty() && allowed.size() != num_words) throw BackendError("a mask does not match the vocabulary");
      if (used + adjustments.size() > max_adjustments(step.limits)) break;
      mailbox.rows[row] = {requests[row].settings, static_cast<int>(used), static_cast<int>(adjustments.size()),
                           !allowed.empty()};
      std::ranges::copy(allowed, mailbox.masks + static_cast<size_t>(row) * num_words);
      mailbox.rows[row].settings.num_top_logprobs =
          std::min({requests[row].settings.num_top_logprobs, kMaxTopLogprobs, vocab_size});
      used = std::ranges::copy(adjustments, mailbox.adjustments + used).out - mailbox.adjustments;
    }
    if (adjusts) queue.launch("sample adjust", adjust_kernel, {row - turn.first_row, kThreads}, turn);
  }

  if (num_rows > 0) {
    const LaunchShape slices{dim3(num_rows, kSliceStride / kSliceThreads), kSliceThreads};
    const LaunchShape rows{num_rows, kRankThreads, sizeof(RankShared)};
    if (masks) {
      queue.launch("sample mask", mask_kernel, {dim3(num_rows, ceil_div(num_words, kThreads)), kThreads}, params);
    }
    queue.launch("sample slices", slice_kernel, slices, params);
    queue.launch("sample choose", choose_kernel, rows, params);
    if (std::ranges::any_of(requests, [](const SampleRequest& r) { return r.settings.draft_index > 0; })) {
      queue.launch("sample accept", accept_kernel, {num_rows, 32}, params);
    }
    if (keeps_raw_logits) {
      params.logits = scratch.raw_logits;
      queue.launch("sample slices", slice_kernel, slices, params);
    }
    if (wants_logprobs) queue.launch("sample logprobs", logprobs_kernel, rows, params);
  }
  // Without a fence, the next step's plan crosses the bus while these kernels run.
  queue.launch_deferred();
  if (queue.is_profiling()) queue.fence();
  check(cudaEventRecord(mailbox.done.get(), queue.stream()), "ending a step");
  num_launched_ += 1;
}

std::vector<SampleResult> Sampler::collect() {
  if (num_collected_ == num_launched_) throw BackendError("no step is queued");
  const Mailbox& mailbox = mailboxes_[num_collected_++ % kMaxQueuedSteps];
  check(cudaEventSynchronize(mailbox.done.get()), "running a step");
  std::vector<SampleResult> results(mailbox.num_rows);
  for (size_t row = 0; row < results.size(); ++row) {
    const Result& result = mailbox.results[row];
    results[row].chosen = result.chosen;
    results[row].stands = result.stands;
    results[row].top.assign(result.top, result.top + std::max(0, mailbox.rows[row].settings.num_top_logprobs));
  }
  return results;
}

}  // namespace outrider::kernels::cuda
