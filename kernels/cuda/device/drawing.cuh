// Steps 2 and 3 of the sampling chain, for tokens and for drafts. `token_ids` maps a reduced vocabulary to the ids that
// the noise is drawn for, and is null for a whole one.
#pragma once

#include "kernels/cuda/device/ranking.cuh"

namespace outrider::kernels::cuda {

// The candidate's entry in the draw, or 0 if min-p removes it.
__device__ inline RankKey draw_key(RankKey key, RankKey best, const SampleSettings& settings,
                                   const TokenId* token_ids) {
  const float logit = key_logit(key);
  if (key != best && (logit == -INFINITY || (settings.min_p > 0 && logit < key_logit(best) + logf(settings.min_p)))) {
    return 0;
  }
  const TokenId token = token_ids == nullptr ? key_token(key) : token_ids[key_token(key)];
  const float noise = -logf(-logf(sampling_uniform(settings.seed, settings.draw, token)));
  return rank_key((key >> 32 == best >> 32 ? 0 : (logit - key_logit(best)) / settings.temperature) + noise,
                  key_token(key));
}

// The usual case: a top-k small enough to rank outright.
__device__ inline RankKey draw_among_few(const RowRanker& ranker, int count, const SampleSettings& settings,
                                         const TokenId* token_ids) {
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
  return kept ? draw_key(ranked[threadIdx.x], ranker.best(), settings, token_ids) : 0;
}

__device__ inline RankKey draw_among_many(const RowRanker& ranker, int count, int vocab_size,
                                          const SampleSettings& settings, const TokenId* token_ids) {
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
    if (key >= floor) winner = max(winner, draw_key(key, ranker.best(), settings, token_ids));
  });
  return winner;
}

// Every thread of the block gets the index of the chosen logit.
__device__ inline int draw(const RowRanker& ranker, int vocab_size, const SampleSettings& settings,
                           const TokenId* token_ids) {
  const int count = settings.top_k > 0 ? min(settings.top_k, vocab_size) : vocab_size;
  if (settings.temperature <= 0 || count == 1) return key_token(ranker.best());
  return key_token(ranker.block_best(count <= kMaxRanked
                                         ? draw_among_few(ranker, count, settings, token_ids)
                                         : draw_among_many(ranker, count, vocab_size, settings, token_ids)));
}

}  // namespace outrider::kernels::cuda
