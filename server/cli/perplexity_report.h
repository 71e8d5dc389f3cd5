// What `outrider perplexity` prints. Labels and columns are llama-perplexity's, for the scripts that read them.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>

#include "engine/quality/statistics.h"

namespace outrider::cli {

class PerplexityReport {
 public:
  enum class Form : uint8_t { kOneLine, kColumns, kDivergence };

  PerplexityReport(Form form, int chunk_tokens, std::ostream& out)
      : form_(form), chunk_tokens_(chunk_tokens), out_(out) {}

  // Prints the figures so far.
  void add_chunk(std::span<const kernels::RowScore> scores);
  void finish() const;

 private:
  void print_divergence_row() const;
  void print_perplexities() const;
  void print_divergences() const;
  void print_probabilities() const;

  Form form_;
  int chunk_tokens_;
  std::ostream& out_;
  engine::QualityStatistics statistics_;
  int64_t num_chunks_ = 0;
};

}  // namespace outrider::cli
