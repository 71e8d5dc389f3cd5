// The figures that an evaluation reports.
#pragma once

#include <span>
#include <vector>

#include "kernels/tools/logit_rows.h"

namespace outrider::engine {

struct Estimate {
  double value = 0;
  double error = 0;  // its standard error

  // Errors are carried through to first order.
  [[nodiscard]] Estimate exp() const;
  [[nodiscard]] Estimate sqrt() const;
  [[nodiscard]] Estimate percent() const { return {100 * value, 100 * error}; }
};

// One number for each scored position.
class Series {
 public:
  void add(double value);
  [[nodiscard]] Estimate mean() const;
  // For each share from 0 to 1, interpolated between neighbours. The series is not empty.
  [[nodiscard]] std::vector<double> quantiles(std::span<const double> shares) const;

 private:
  std::vector<double> values_;
  double mean_ = 0;
  double squared_deviations_ = 0;
};

// All but `loss` need a base.
struct QualityStatistics {
  void add(std::span<const kernels::RowScore> scores);
  [[nodiscard]] double loss_correlation() const;
  [[nodiscard]] Estimate perplexity_difference() const;

  Series loss;  // its mean is the logarithm of the perplexity
  Series base_loss;
  Series extra_loss;
  Series divergence;
  Series probability_change;  // of the text's next token
  Series squared_probability_change;
  Series same_top;  // 1 or 0
};

}  // namespace outrider::engine
