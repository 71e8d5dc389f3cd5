// Limits on which tokens a sequence may choose. engine/grammar/ implements them, and the step loop applies them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "kernels/dtype.h"

namespace outrider::engine {

// Follows one sequence's generated tokens. Used by one thread at a time, and quick enough for the engine's.
class TokenConstraint {
 public:
  TokenConstraint() = default;
  TokenConstraint(const TokenConstraint&) = delete;
  TokenConstraint& operator=(const TokenConstraint&) = delete;
  virtual ~TokenConstraint() = default;

  // Writes which tokens may come next, as kernels::SampleRequest::allowed holds them; at least one may. False means
  // that all may, and then the mask is unspecified. Not called after an end token.
  [[nodiscard]] virtual bool fill_mask(std::span<uint32_t> mask) = 0;
  // False, with nothing changed, if the token may not come next.
  [[nodiscard]] virtual bool accept(TokenId token) = 0;
  // Undoes the last `num_tokens` acceptances, at most kernels::kMaxDrafts of them.
  virtual void roll_back(int num_tokens) = 0;
};

// Immutable, so that requests and threads can share one.
class ConstraintSource {
 public:
  ConstraintSource() = default;
  ConstraintSource(const ConstraintSource&) = delete;
  ConstraintSource& operator=(const ConstraintSource&) = delete;
  virtual ~ConstraintSource() = default;

  [[nodiscard]] virtual std::unique_ptr<TokenConstraint> start() const = 0;
};

}  // namespace outrider::engine
