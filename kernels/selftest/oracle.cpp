#include "kernels/selftest/oracle.h"

// The reference computes in host memory and in FP32, so it reads and writes the tables themselves.
namespace outrider::kernels::selftest {

Oracle::Oracle(Backend& reference, int max_rows, int vocab_size) : rig_(reference) {
  rig_.prepare({.max_rows = max_rows, .max_outputs = max_rows, .vocab_size = vocab_size});
}

Table Oracle::embed(const Matrix& table, const std::vector<TokenId>& tokens) {
  StepLayout layout = fresh_runs({static_cast<int>(tokens.size())});
  layout.tokens = tokens;
  Table rows(layout.num_rows(), table.spec().num_inputs);
  Table normed = rows;
  const std::vector<float> norm_weight(rows.width);
  rig_.run_step(layout, [&] {
    rig_.backend().embed(table, {rows.values.data(), {normed.values.data()}, norm_weight.data(), kEpsilon});
  });
  return rows;
}

Table Oracle::multiply(const Matrix& matrix, Table input) {
  StepLayout layout = fresh_runs({input.num_rows});
  layout.output_rows = counting(0, input.num_rows);
  Table output(input.num_rows, matrix.spec().num_outputs());
  rig_.backend().set_step(layout);
  rig_.backend().project_logits(matrix, nullptr, {input.values.data()}, output.values.data());
  return output;
}

SampleResult Oracle::sample(std::span<const float> logits, SampleRequest request) {
  StepLayout layout = fresh_runs({1});
  layout.output_rows = {0};
  std::vector<float> copy(logits.begin(), logits.end());
  request.settings.slot = 0;
  rig_.backend().set_step(layout);
  rig_.backend().sample(copy.data(), std::span(&request, 1));
  return rig_.backend().collect().at(0);
}

}  // namespace outrider::kernels::selftest
