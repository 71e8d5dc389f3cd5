// The sampling chain by selection: nothing is sorted but the log-probabilities that are reported.
#include "kernels/reference/sampling.h"

#include "kernels/cpu/cpu_backend.h"

namespace outrider::kernels::cpu {
namespace {

using reference::Candidate;
using Candidates = std::vector<Candidate>;

constexpr auto kRanksBefore = [](const Candidate& a, const Candidate& b) { return reference::ranks_before(a, b); };

// The best `count` tokens, in no order. Most tokens cost one comparison with the worst of those kept so far.
Candidates best_tokens(std::span<const float> logits, size_t count) {
  count = std::min(count, logits.size());
  Candidates kept;
  if (count == 0) return kept;
  const auto keep_best = [&] {
    std::nth_element(kept.begin(), kept.begin() + static_cast<ptrdiff_t>(count) - 1, kept.end(), kRanksBefore);
    kept.resize(count);
    return kept.back().logit;
  };
  for (size_t token = 0; token < count; ++token) kept.push_back({logits[token], static_cast<TokenId>(token)});
  float threshold = keep_best();
  for (size_t token = count; token < logits.size(); ++token) {
    if (logits[token] <= threshold) [[likely]]
      continue;
    kept.push_back({logits[token], static_cast<TokenId>(token)});
    if (kept.size() == 2 * count) threshold = keep_best();
  }
  keep_best();
  return kept;
}

Candidates tokens_from(std::span<const float> logits, float lowest) {
  Candidates kept;
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] >= lowest) kept.push_back({logits[token], static_cast<TokenId>(token)});
  }
  return kept;
}

double mass_of(std::span<const Candidate> candidates, float best_logit) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += std::exp(candidate.logit - best_logit);
  return mass;
}

// Keeps the fewest of the best whose mass reaches `wanted`, by halving the range that the last of them lies in.
void keep_mass(Candidates& kept, float best_logit, double wanted) {
  auto first = kept.begin();
  auto end = kept.end();
  while (end - first > 1) {
    const auto middle = first + (end - first) / 2;
    std::nth_element(first, middle, end, kRanksBefore);
    const double mass = mass_of({first, middle}, best_logit);
    if (mass >= wanted) {
      end = middle;
    } else {
      wanted -= mass;
      first = middle;
    }
  }
  kept.erase(end, kept.end());
}

TokenId choose(const VectorKernels& kernels, std::span<const float> logits, const SampleSettings& settings) {
  const Candidate best = best_tokens(logits, 1).front();
  if (settings.temperature <= 0 || std::isinf(best.logit)) return best.token;

  // The noise of a draw lies between -2.9 and 16.7, so a token further behind than that cannot win.
  constexpr float kLargestNoise = 16.7F;
  constexpr float kNoiseRange = 19.6F;
  float lowest = best.logit - kNoiseRange * settings.temperature;
  if (settings.min_p > 0) lowest = std::max(lowest, best.logit + std::log(std::min(settings.min_p, 1.0F)));

  Candidates kept;
  double total = 0;
  if (settings.top_k > 0 && settings.top_k < std::ssize(logits)) {
    kept = best_tokens(logits, settings.top_k);
    total = mass_of(kept, best.logit);
  } else {
    if (settings.top_p < 1) {
      total = kernels.sum_exp(logits.data(), static_cast<int>(logits.size()), best.logit);
      // Even a whole vocabulary of tokens this unlikely would weigh less than what top-p drops.
      const double negligible =
          (1 - std::max(settings.top_p, 0.0F)) * total / (2.0 * static_cast<double>(logits.size()));
      lowest = std::max(lowest, best.logit + static_cast<float>(std::log(negligible)));
    }
    // Tokens under `lowest` rank last, so leaving them out early changes top-p only through the total.
    kept = tokens_from(logits, lowest);
  }
  if (settings.top_p < 1) keep_mass(kept, best.logit, settings.top_p * total);

  TokenId choice = best.token;
  float best_score = reference::draw_score(best, best.logit, settings);
  for (const Candidate& candidate : kept) {
    if (candidate.logit < lowest || (candidate.logit - best.logit) / settings.temperature + kLargestNoise < best_score)
      continue;
    const float score = reference::draw_score(candidate, best.logit, settings);
    if (score > best_score) {
      best_score = score;
      choice = candidate.token;
    }
  }
  return choice;
}

}  // namespace

SampleResult CpuBackend::sample_row(std::span<float> logits, const SampleRequest& request) const {
  const SampleSettings& settings = request.settings;
  for (float& logit : logits) logit = reference::without_nan(logit);
  const auto choose_in = [&](std::span<float> scratch) {
    if (settings.scored_token >= 0) return settings.scored_token;
    reference::adjust_logits(scratch, request);
    return choose(kernels_, scratch, settings);
  };
  if (settings.num_top_logprobs < 0) return {.chosen = {.token = choose_in(logits)}};

  Candidates top = best_tokens(logits, std::max(settings.num_top_logprobs, 1));
  std::ranges::sort(top, kRanksBefore);
  const float largest = top.front().logit;
  const auto log_total =
      static_cast<float>(std::log(kernels_.sum_exp(logits.data(), static_cast<int>(logits.size()), largest)));
  const auto with_logprob = [&](const Candidate& it) { return TokenLogprob{it.token, it.logit - largest - log_total}; };
  SampleResult result;
  if (settings.num_top_logprobs > 0) std::ranges::transform(top, std::back_inserter(result.top), with_logprob);

  std::vector<float> scratch(logits.begin(), logits.end());
  const TokenId choice = choose_in(scratch);
  result.chosen = with_logprob({logits[choice], choice});
  return result;
}

}  // namespace outrider::kernels::cpu
