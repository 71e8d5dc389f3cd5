#include "server/cli/perplexity_report.h"

#include <spdlog/fmt/fmt.h>

#include <array>

namespace outrider::cli {
namespace {

std::string with_error(const engine::Estimate& estimate, int width, int num_decimals) {
  return fmt::format("{0:{2}.{3}f} ± {1:{2}.{3}f}", estimate.value, estimate.error, width, num_decimals);
}

std::string as_percentage(const engine::Estimate& share) {
  return fmt::format("{:6.3f} ± {:5.3f} %", share.percent().value, share.percent().error);
}

std::string quantile_label(double share) {
  if (share == 0 || share == 1) return share == 0 ? "Minimum" : "Maximum";
  return share == 0.5 ? "Median" : fmt::format("{:4.1f}%", 100 * share);
}

}  // namespace

void PerplexityReport::add_chunk(std::span<const kernels::RowScore> scores) {
  statistics_.add(scores);
  ++num_chunks_;
  const engine::Estimate loss = statistics_.loss.mean();
  if (form_ == Form::kDivergence) {
    print_divergence_row();
  } else if (form_ == Form::kOneLine) {
    out_ << fmt::format("[{}]{:.4f},", num_chunks_, loss.exp().value);
  } else {
    out_ << fmt::format("{:8}  {:.4f}  {:f}  {:f}\n", (num_chunks_ - 1) * chunk_tokens_, loss.exp().value, loss.value,
                        loss.error);
  }
  out_.flush();
}

void PerplexityReport::finish() const {
  if (form_ == Form::kDivergence) {
    print_perplexities();
    print_divergences();
    return print_probabilities();
  }
  const engine::Estimate perplexity = statistics_.loss.mean().exp();
  out_ << fmt::format("\nFinal estimate: PPL = {:.4f} +/- {:.5f}\n", perplexity.value, perplexity.error);
}

void PerplexityReport::print_divergence_row() const {
  if (num_chunks_ == 1) {
    out_ << fmt::format("chunk{:>16}{:>35}{:>23}{:>20}{:>22}\n", "PPL", "ln(PPL(Q)/PPL(base))", "KL Divergence",
                        "Δp RMS", "Same top p");
  }
  out_ << fmt::format("{:4}    {}    {}    {}    {} %    {} %\n", num_chunks_,
                      with_error(statistics_.loss.mean().exp(), 9, 4), with_error(statistics_.extra_loss.mean(), 10, 5),
                      with_error(statistics_.divergence.mean(), 10, 5),
                      with_error(statistics_.squared_probability_change.mean().sqrt().percent(), 6, 3),
                      with_error(statistics_.same_top.mean().percent(), 6, 3));
}

void PerplexityReport::print_perplexities() const {
  const auto print = [this](const char* label, const engine::Estimate& estimate) {
    out_ << fmt::format("{:<30}: {}\n", label, with_error(estimate, 10, 6));
  };
  out_ << "\n====== Perplexity statistics ======\n";
  print("Mean PPL(Q)", statistics_.loss.mean().exp());
  print("Mean PPL(base)", statistics_.base_loss.mean().exp());
  out_ << fmt::format("Cor(ln(PPL(Q)), ln(PPL(base))): {:6.2f}%\n", 100 * statistics_.loss_correlation());
  print("Mean ln(PPL(Q)/PPL(base))", statistics_.extra_loss.mean());
  print("Mean PPL(Q)/PPL(base)", statistics_.extra_loss.mean().exp());
  print("Mean PPL(Q)-PPL(base)", statistics_.perplexity_difference());
}

void PerplexityReport::print_divergences() const {
  constexpr std::array kShares{1.0, 0.999, 0.99, 0.95, 0.9, 0.5, 0.1, 0.05, 0.01, 0.001, 0.0};
  out_ << "\n====== KL divergence statistics ======\n"
       << "Mean    KLD: " << with_error(statistics_.divergence.mean(), 10, 6) << '\n';
  const std::vector<double> values = statistics_.divergence.quantiles(kShares);
  for (size_t i = 0; i < kShares.size(); ++i) {
    out_ << fmt::format("{:<7} KLD: {:10.6f}\n", quantile_label(kShares[i]), values[i]);
  }
}

void PerplexityReport::print_probabilities() const {
  constexpr std::array kShares{1.0, 0.999, 0.99, 0.95, 0.9, 0.75, 0.5, 0.25, 0.1, 0.05, 0.01, 0.001, 0.0};
  out_ << "\n====== Token probability statistics ======\n"
       << "Mean    Δp: " << as_percentage(statistics_.probability_change.mean()) << '\n';
  const std::vector<double> values = statistics_.probability_change.quantiles(kShares);
  for (size_t i = 0; i < kShares.size(); ++i) {
    out_ << fmt::format("{:<7} Δp: {:6.3f}%\n", quantile_label(kShares[i]), 100 * values[i]);
  }
  out_ << "RMS Δp    : " << as_percentage(statistics_.squared_probability_change.mean().sqrt()) << '\n'
       << "Same top p: " << as_percentage(statistics_.same_top.mean()) << '\n';
}

}  // namespace outrider::cli
