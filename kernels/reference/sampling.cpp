#include "kernels/reference/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/reference/reference_backend.h"

namespace outrider::kernels {
namespace {

using reference::Candidate;
using reference::without_nan;

float adjusted(float logit, float bias, int count, const SampleSettings& settings) {
  logit += bias;
  if (count > 0) {
    logit = logit > 0 ? logit / settings.repeat_penalty : logit * settings.repeat_penalty;
    logit -= static_cast<float>(count) * settings.frequency_penalty + settings.presence_penalty;
  }
  return without_nan(logit);
}

// The best `count` tokens, best first.
std::vector<Candidate> ranked(std::span<const float> logits, size_t count) {
  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  for (const float logit : logits) candidates.push_back({logit, static_cast<TokenId>(candidates.size())});
  const auto end = candidates.begin() + static_cast<ptrdiff_t>(std::min(count, logits.size()));
  std::ranges::nth_element(candidates, end, reference::ranks_before);
  candidates.erase(end, candidates.end());
  std::ranges::sort(candidates, reference::ranks_before);
  return candidates;
}

TokenId choose(std::span<const float> logits, const SampleSettings& settings) {
  const Candidate best = ranked(logits, 1).front();
  if (settings.temperature <= 0 || std::isinf(best.logit)) return best.token;
  std::vector<Candidate> kept = ranked(logits, settings.top_k > 0 ? settings.top_k : logits.size());

  if (settings.top_p < 1) {
    const auto mass = [&](const Candidate& it) { return std::exp(static_cast<double>(it.logit) - best.logit); };
    double total = 0;
    for (const Candidate& candidate : kept) total += mass(candidate);
    size_t count = 1;
    for (double sum = mass(best); count < kept.size() && sum < settings.top_p * total; ++count)
      sum += mass(kept[count]);
    kept.resize(count);
  }
  if (settings.min_p > 0) {
    while (kept.size() > 1 && kept.back().logit < best.logit + std::log(settings.min_p)) kept.pop_back();
  }
  const auto score = [&](const Candidate& it) { return reference::draw_score(it, best.logit, settings); };
  return std::ranges::max(kept, {}, score).token;
}

}  // namespace

void reference::adjust_logits(std::span<float> logits, const SampleRequest& request) {
  for (const TokenAdjustment& it : request.adjustments) {
    logits[it.token] = adjusted(logits[it.token], it.bias, it.count, request.settings);
  }
  if (request.allowed.empty()) return;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (!is_allowed(request.allowed.data(), token)) logits[token] = -std::numeric_limits<float>::infinity();
  }
}

float reference::draw_score(const Candidate& candidate, float best_logit, const SampleSettings& settings) {
  const float uniform = sampling_uniform(settings.seed, settings.draw, candidate.token);
  return (candidate.logit - best_logit) / settings.temperature - std::log(-std::log(uniform));
}

SampleResult ReferenceBackend::sample_row(std::span<float> logits, const SampleRequest& request) const {
  std::ranges::transform(logits, logits.begin(), without_nan);
  std::vector<float> adjusted_logits(logits.begin(), logits.end());
  reference::adjust_logits(adjusted_logits, request);
  SampleResult result;
  const TokenId scored = request.settings.scored_token;
  result.chosen.token = scored >= 0 ? scored : choose(adjusted_logits, request.settings);
  if (request.settings.num_top_logprobs < 0) return result;

  const double best = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - best);
  const auto logprob = [&](TokenId token) { return static_cast<float>(logits[token] - best - std::log(total)); };
  result.chosen.logprob = logprob(result.chosen.token);
  for (const Candidate& candidate : ranked(logits, request.settings.num_top_logprobs)) {
    result.top.push_back({candidate.token, logprob(candidate.token)});
  }
  return result;
}

}  // namespace outrider::kernels
