// What the sampling op takes and gives, and the random numbers that every backend draws.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/dtype.h"

#ifdef __CUDACC__
#define OUTRIDER_HOST_DEVICE __host__ __device__
#else
#define OUTRIDER_HOST_DEVICE
#endif

namespace outrider::kernels {

inline constexpr int kMaxTopLogprobs = 128;

struct TokenAdjustment {
  TokenId token = 0;
  float bias = 0;     // minus infinity bans the token
  int32_t count = 0;  // occurrences in the penalty window
};

// The chain, in llama-server's order. Tokens rank by logit, and a tie goes to the lower id. NaN counts as -infinity.
//  0. A token that the request does not allow gets -infinity, whatever step 1 would make of it.
//  1. logit += bias. Where count > 0: logit = logit > 0 ? logit / repeat_penalty : logit * repeat_penalty, and then
//     logit -= count * frequency_penalty + presence_penalty.
//  2. Keep the best top_k; of those, the fewest whose softmax (at temperature 1) sums to top_p or more; of those, the
//     ones with logit >= best + log(min_p). The best token always stays.
//  3. Choose the largest (logit - best) / temperature - log(-log(sampling_uniform(seed, draw, token))).
struct SampleSettings {
  float temperature = 0;  // 0 or less takes the best token
  int32_t top_k = 0;      // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  uint64_t seed = 0;
  uint32_t draw = 0;  // which of the sequence's tokens this is
  int32_t slot = 0;   // the choice becomes this slot's kLastSampled
  // The slot's last sampled token, which the host has not seen yet, adds one to its count.
  bool count_last_sampled = false;
  int32_t num_top_logprobs = -1;  // up to kMaxTopLogprobs; 0 gives only the chosen token's, and -1 none
  // Verification: the row's input is the sequence's draft with this number, and the request before this one is for the
  // row before it. The request stands if that one stands and chose this row's input; with 0 it always stands. Of a
  // slot's requests, the last that stands gives kLastSampled.
  int32_t draft_index = 0;
  // This many of the slot's drafts on the device, ending with number draft_index, add one each to their counts.
  int32_t num_counted_drafts = 0;
  // Scoring a prompt: if not negative, this is the choice, whatever the chain says, and kLastSampled stays as it is.
  TokenId scored_token = -1;
};

struct SampleRequest {
  SampleSettings settings;
  std::vector<TokenAdjustment> adjustments;  // each token at most once, so no more than the vocabulary holds
  // Empty allows all. Otherwise mask_words(vocabulary) long, and token t is allowed if bit t % 32 of word t / 32 is
  // set.
  std::vector<uint32_t> allowed;
};

constexpr int mask_words(int vocab_size) { return (vocab_size + 31) / 32; }

OUTRIDER_HOST_DEVICE constexpr bool is_allowed(const uint32_t* mask, TokenId token) {
  return ((mask[token / 32] >> (static_cast<uint32_t>(token) % 32)) & 1U) != 0;
}

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;
};

// Log-probabilities are those of the model's own logits, before step 0.
struct SampleResult {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // best first
  bool stands = true;             // false after a rejected draft, and then the rest means nothing
};

// SplitMix64's output function.
OUTRIDER_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

// Strictly between 0 and 1. It has no state, so a seed gives the same text whatever else is in the batch.
OUTRIDER_HOST_DEVICE constexpr float sampling_uniform(uint64_t seed, uint32_t draw, TokenId token) {
  const uint64_t counter = (static_cast<uint64_t>(draw) << 32U) | static_cast<uint32_t>(token);
  const uint64_t bits = mix_bits(mix_bits(seed) + (counter + 1) * 0x9E3779B97F4A7C15ULL);
  return (static_cast<float>(bits >> 41U) + 0.5F) * 0x1p-23F;
}

}  // namespace outrider::kernels
