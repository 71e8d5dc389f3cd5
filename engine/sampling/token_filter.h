// Applies a sequence's constraint to the rows that it samples.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/constraint.h"
#include "kernels/sampling.h"

namespace outrider::engine {

// A constraint that fails ends only its own request: nothing here throws once the filter is made.
class TokenFilter {
 public:
  TokenFilter(std::shared_ptr<const ConstraintSource> source, std::vector<TokenId> end_tokens, int vocab_size);

  // With each token that the sequence has chosen, in order.
  void advance(TokenId token);
  // `requests` are for the next token, and then for the token after each of `drafts`.
  void restrict(std::span<kernels::SampleRequest> requests, std::span<const TokenId> drafts);

  // Whether the constraint left few choices for the last token, as for the punctuation and keys of JSON.
  [[nodiscard]] bool has_steered() const { return has_steered_; }
  [[nodiscard]] const std::optional<std::string>& error() const { return error_; }

 private:
  void attempt(const std::function<void()>& work);
  void restrict_row(std::span<kernels::SampleRequest> requests, int row);
  [[nodiscard]] bool is_end_token(TokenId token) const;

  std::shared_ptr<const ConstraintSource> source_;
  std::unique_ptr<TokenConstraint> constraint_;
  std::vector<TokenId> end_tokens_;
  int vocab_size_;
  bool has_ended_ = false;
  bool has_steered_ = false;
  uint32_t steered_rows_ = 0;  // a bit for each row that was last restricted and has not been advanced over
  std::optional<std::string> error_;
};

}  // namespace outrider::engine
