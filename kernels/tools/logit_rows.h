// What one position's logits say about a text, and about another model's.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/dtype.h"

namespace outrider::kernels {

// A saved row, as llama-perplexity has it: a step and a floor as floats, and then a 16-bit code for each token, padded
// to an even number. A token's log-probability is floor + step * code. The floor is at most 16 below the best token.
constexpr size_t saved_row_bytes(int vocab_size) { return 2 * sizeof(float) + (size_t{1} + vocab_size) / 2 * 4; }

struct RowScore {
  double loss = 0;  // the negative log-probability of the text's next token
  // Only against a base.
  double base_loss = 0;
  double divergence = 0;  // of this row from the base's, in nats
  bool has_same_top = false;
};

class LogitRow {
 public:
  // The logits must outlive it.
  explicit LogitRow(std::span<const float> logits);

  // The rest has no meaning unless this holds.
  [[nodiscard]] bool is_finite() const;
  [[nodiscard]] RowScore score(TokenId next) const { return {.loss = log_total_ - logits_[next]}; }
  [[nodiscard]] RowScore compare(TokenId next, const std::byte* saved_base) const;
  void save(std::byte* saved) const;

 private:
  std::span<const float> logits_;
  size_t top_ = 0;
  double log_total_ = 0;  // of the logits' exponentials
};

}  // namespace outrider::kernels
