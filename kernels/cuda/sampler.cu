#include "kernels/cuda/sampler.h"

#include <algorithm>

#include "kernels/cuda/device/ranking.cuh"

namespace outrider::kernels::cuda {

struct Sampler::Row {
  SampleSettings settings;
  int first_adjustment;
  int num_adjustments;
};

struct Sampler::Result {
  TokenLogprob chosen;
  TokenLogprob top[kMaxTopLogprobs];
};

namespace {

constexpr int kThreads = 256;

// Room for a long penalty window in every row, or for one row that adjusts every token. A step with more goes in turns.
size_t max_adjustments(const StepLimits& limits) {
  return std::max<size_t>(limits.vocab_size, size_t{1024} * limits.max_outputs);
}

struct Scratch {
  float* raw_logits;    // [outputs][vocabulary]: a copy for log-probabilities, when the logits are adjusted
  RankKey* slice_best;  // [outputs][kNumSlices]
};

Scratch carve(const StepLimits& limits, Carver& carver) {
  const size_t num_rows = limits.max_outputs;
  return {carver.take<float>(num_rows * limits.vocab_size), carver.take<RankKey>(num_rows * kNumSlices)};
}

struct Params {
  float* logits;
  RankKey* slice_best;
  const Sampler::Row* rows;
  Sampler::Result* results;
  const TokenAdjustment* adjustments;
  TokenId* last_sampled;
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
  const TokenId pending = row.settings.count_last_sampled ? p.last_sampled[row.settings.slot] : -1;
  bool saw_pending = false;
  for (int i = threadIdx.x; i < row.num_adjustments; i += kThreads) {
    if (i >= kThreads) entry = adjustments[i];
    saw_pending |= entry.token == pending;
    adjust(p.row_logits()[entry.token], entry.bias, entry.count + (entry.token == pending), row.settings);
  }
  if (!__syncthreads_or(saw_pending) && pending >= 0 && threadIdx.x == 0) {
    adjust(p.row_logits()[pending], 0, 1, row.settings);
  }
}

// A warp for each slice.
__global__ void __launch_bounds__(kThreads) slice_kernel(const Params p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const int first = blockIdx.y * kThreads + threadIdx.x;
  RankKey best = 0;
#pragma unroll 16
  for (int token = first; token < p.vocab_size; token += kSliceStride) {
    best = max(best, rank_key(p.row_logits()[token], token));
  }
  best = warp_best(best);
  if (threadIdx.x % 32 == 0) p.slice_best[p.row() * kNumSlices + first / 32] = best;
}

// The candidate's entry in the draw, or 0 if min-p removes it.
__device__ RankKey draw_key(RankKey key, RankKey best, const SampleSettings& settings) {
  const float logit = key_logit(key);
  if (key != best && (logit == -INFINITY || (settings.min_p > 0 && logit < key_logit(best) + logf(settings.min_p)))) {
    return 0;
  }
  const float noise = -logf(-logf(sampling_uniform(settings.seed, settings.draw, key_token(key))));
  return rank_key((key >> 32 == best >> 32 ? 0 : (logit - key_logit(best)) / settings.temperature) + noise,
                  key_token(key));
}

// The usual case: a top-k small enough to rank outright.
__device__ RankKey draw_among_few(const RowRanker& ranker, int count, const SampleSettings& settings) {
  __shared__ float masses[kMaxRanked];
  const RankKey* ranked = ranker.rank_best(count);
  if (threadIdx.x < count) masses[threadIdx.x] = ranker.relative_mass(ranked[threadIdx.x]);
  __syncthreads();
  if (threadIdx.x >= count) return 0;
  float before = 0;
  float total = 0;
  for (int i = 0; i < count; ++i) {
    if (i == threadIdx.x) before = total;
    total += masses[i];
  }
  const bool kept = threadIdx.x == 0 || settings.top_p >= 1 || before < settings.top_p * total;
  return kept ? draw_key(ranked[threadIdx.x], ranker.best(), settings) : 0;
}

__device__ RankKey draw_among_many(const RowRanker& ranker, int count, int vocab_size, const SampleSettings& settings) {
  RankKey floor = count < vocab_size ? ranker.find_kth(count) : 0;
  if (settings.top_p < 1) {
    constexpr float kWholeMass = 0x1p31F;
    const float scale = kWholeMass / ranker.mass_from(floor);
    const auto weight = [&](RankKey key) {
      return key >= floor ? __float2uint_rn(ranker.relative_mass(key) * scale) : 0;
    };
    floor = max(floor, ranker.find_floor(max(1U, __float2uint_rn(settings.top_p * kWholeMass)), weight));
  }
  RankKey winner = 0;
  ranker.for_each([&](RankKey key) {
    if (key >= floor) winner = max(winner, draw_key(key, ranker.best(), settings));
  });
  return winner;
}

__global__ void __launch_bounds__(kRankThreads) choose_kernel(const Params p, uint64_t* stamp) {
  extern __shared__ __align__(16) std::byte rank_shared[];
  let_next_kernel_start();
  const SampleSettings& settings = fetch_row(p).settings;
  wait_for_inputs(stamp);
  const RowRanker ranker(p.row_logits(), p.vocab_size, p.slice_best + p.row() * kNumSlices,
                         *reinterpret_cast<RankShared*>(rank_shared));
  const int count = settings.top_k > 0 ? min(settings.top_k, p.vocab_size) : p.vocab_size;
  RankKey winner = ranker.best();
  if (settings.temperature > 0 && count > 1) {
    winner = ranker.block_best(count <= kMaxRanked ? draw_among_few(ranker, count, settings)
                                                   : draw_among_many(ranker, count, p.vocab_size, settings));
  }
  if (threadIdx.x > 0) return;
  p.last_sampled[settings.slot] = key_token(winner);
  p.results[p.row()].chosen = {key_token(winner), 0};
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
    const TokenId chosen = p.last_sampled[settings.slot];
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
          carver.take<TokenAdjustment>(max_adjustments(limits))};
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
      logits, scratch.slice_best, mailbox.rows, mailbox.results, mailbox.adjustments, step.last_sampled, vocab_size, 0};

  const bool wants_logprobs =
      std::ranges::any_of(requests, [](const SampleRequest& r) { return r.settings.num_top_logprobs >= 0; });
  const bool adjusts = std::ranges::any_of(
      requests, [](const SampleRequest& r) { return !r.adjustments.empty() || r.settings.count_last_sampled; });
  if (wants_logprobs && adjusts) {
    queue.fence();
    check(cudaMemcpyAsync(scratch.raw_logits, logits, requests.size() * vocab_size * sizeof(float),
                          cudaMemcpyDeviceToDevice, queue.stream()),
          "copying logits");
  }

  const auto num_rows = static_cast<unsigned>(requests.size());
  for (unsigned row = 0; row < num_rows;) {
    if (row > 0) queue.synchronize();  // the previous turn's adjustments are about to be overwritten
    Params turn = params;
    turn.first_row = static_cast<int>(row);
    for (size_t used = 0; row < num_rows; ++row) {
      const std::vector<TokenAdjustment>& adjustments = requests[row].adjustments;
      if (std::ssize(adjustments) > vocab_size) throw BackendError("a row adjusts more tokens than there are");
      if (used + adjustments.size() > max_adjustments(step.limits)) break;
      mailbox.rows[row] = {requests[row].settings, static_cast<int>(used), static_cast<int>(adjustments.size())};
      mailbox.rows[row].settings.num_top_logprobs =
          std::min({requests[row].settings.num_top_logprobs, kMaxTopLogprobs, vocab_size});
      used = std::ranges::copy(adjustments, mailbox.adjustments + used).out - mailbox.adjustments;
    }
    if (adjusts) queue.launch("sample adjust", adjust_kernel, {row - turn.first_row, kThreads}, turn);
  }

  if (num_rows > 0) {
    const LaunchShape slices{dim3(num_rows, kSliceStride / kThreads), kThreads};
    const LaunchShape rows{num_rows, kRankThreads, sizeof(RankShared)};
    queue.launch("sample slices", slice_kernel, slices, params);
    queue.launch("sample choose", choose_kernel, rows, params);
    if (wants_logprobs && adjusts) {
      params.logits = scratch.raw_logits;
      queue.launch("sample slices", slice_kernel, slices, params);
    }
    if (wants_logprobs) queue.launch("sample logprobs", logprobs_kernel, rows, params);
  }
  queue.fence();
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
    results[row].top.assign(result.top, result.top + std::max(0, mailbox.rows[row].settings.num_top_logprobs));
  }
  return results;
}

}  // namespace outrider::kernels::cuda
