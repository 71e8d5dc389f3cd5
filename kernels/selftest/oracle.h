// The reference's plainest ops as functions of tables. Checks of drafting are built from these, on the tokens that the
// subject itself chose, so that a near tie cannot send the two different ways.
#pragma once

#include "kernels/selftest/rig.h"

namespace outrider::kernels::selftest {

class Oracle {
 public:
  Oracle(Backend& reference, int max_rows, int vocab_size);

  const Matrix& load(const RandomMatrix& matrix) { return rig_.load(matrix); }

  Table embed(const Matrix& table, const std::vector<TokenId>& tokens);
  Table multiply(const Matrix& matrix, Table input);
  // A request that refers to no slot's tokens.
  SampleResult sample(std::span<const float> logits, SampleRequest request);

 private:
  Rig rig_;
};

}  // namespace outrider::kernels::selftest
