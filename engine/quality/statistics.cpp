#include "engine/quality/statistics.h"

#include <algorithm>
#include <cmath>

namespace outrider::engine {

Estimate Estimate::exp() const { return {std::exp(value), std::exp(value) * error}; }

Estimate Estimate::sqrt() const { return {std::sqrt(value), value > 0 ? error / (2 * std::sqrt(value)) : 0}; }

// Welford's update, which does not cancel as a sum of squares would.
void Series::add(double value) {
  values_.push_back(value);
  const double deviation = value - mean_;
  mean_ += deviation / static_cast<double>(values_.size());
  squared_deviations_ += deviation * (value - mean_);
}

Estimate Series::mean() const {
  const auto count = static_cast<double>(values_.size());
  return {mean_, count > 1 ? std::sqrt(squared_deviations_ / count / (count - 1)) : 0};
}

std::vector<double> Series::quantiles(std::span<const double> shares) const {
  std::vector<double> sorted = values_;
  std::ranges::sort(sorted);
  std::vector<double> result;
  for (const double share : shares) {
    const double place = share * static_cast<double>(sorted.size() - 1);
    const auto below = static_cast<size_t>(place);
    result.push_back(
        std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], place - std::floor(place)));
  }
  return result;
}

void QualityStatistics::add(std::span<const kernels::RowScore> scores) {
  for (const kernels::RowScore& score : scores) {
    const double change = std::exp(-score.loss) - std::exp(-score.base_loss);
    loss.add(score.loss);
    base_loss.add(score.base_loss);
    extra_loss.add(score.loss - score.base_loss);
    divergence.add(score.divergence);
    probability_change.add(change);
    squared_probability_change.add(change * change);
    same_top.add(score.has_same_top ? 1 : 0);
  }
}

// From var(a - b) = var(a) + var(b) - 2 cov(a, b).
double QualityStatistics::loss_correlation() const {
  const double own = loss.mean().error;
  const double base = base_loss.mean().error;
  const double extra = extra_loss.mean().error;
  return own * base > 0 ? (own * own + base * base - extra * extra) / (2 * own * base) : 0;
}

Estimate QualityStatistics::perplexity_difference() const {
  const Estimate own = loss.mean().exp();
  const Estimate base = base_loss.mean().exp();
  const double variance =
      own.error * own.error + base.error * base.error - 2 * loss_correlation() * own.error * base.error;
  return {own.value - base.value, std::sqrt(std::max(variance, 0.0))};
}

}  // namespace outrider::engine
