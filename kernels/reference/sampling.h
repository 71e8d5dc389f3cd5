// The pieces of the sampling chain that look at one token at a time.
#pragma once

#include <cmath>
#include <span>

#include "kernels/sampling.h"

namespace outrider::kernels::reference {

struct Candidate {
  float logit = 0;
  TokenId token = 0;
};

constexpr bool ranks_before(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

inline float without_nan(float logit) { return std::isnan(logit) ? -INFINITY : logit; }

// Step 1 of the chain, on logits without NaN.
void adjust_logits(std::span<float> logits, const SampleRequest& request);

// What step 3 maximises.
float draw_score(const Candidate& candidate, float best_logit, const SampleSettings& settings);

}  // namespace outrider::kernels::reference
