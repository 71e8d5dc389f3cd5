#include <algorithm>

#include "kernels/reference/math.h"
#include "kernels/reference/reference_backend.h"

namespace outrider::kernels {

void reference::choose_experts(std::span<const float> router_logits, std::span<ExpertChoice> choices) {
  // An insertion sort that keeps the best few. Until the softmax below, a weight is the expert's logit.
  for (size_t expert = 0; expert < router_logits.size(); ++expert) {
    const float logit = router_logits[expert];
    size_t rank = std::min(expert, choices.size());
    for (; rank > 0 && logit > choices[rank - 1].weight; --rank) {
      if (rank < choices.size()) choices[rank] = choices[rank - 1];
    }
    if (rank < choices.size()) choices[rank] = {static_cast<int>(expert), logit};
  }
  const float best = choices.front().weight;
  float sum = 0;
  for (ExpertChoice& choice : choices) {
    choice.weight = std::exp(choice.weight - best);
    sum += choice.weight;
  }
  for (ExpertChoice& choice : choices) choice.weight /= sum;
}

void ReferenceBackend::experts(const ExpertsOp& op) {
  struct WeightedRow {
    int row;
    float weight;
  };
  const ExpertsShape& shape = op.shape;
  const int width = shape.width;
  const float* input = floats(op.stream.normed);

  const ExpertAdapters adapters = op.adapters != nullptr ? *op.adapters : ExpertAdapters{};
  std::vector<int> all_rows(step().num_rows());
  std::iota(all_rows.begin(), all_rows.end(), 0);
  const float* router_input = op.router_input.data != nullptr ? floats(op.router_input) : input;
  const std::vector<float> router_logits =
      multiply(*op.router, adapters.router, 0, op.router_bias,
               {router_input, row_at(router_input, step().num_rows(), width)}, all_rows);
  std::vector<std::vector<WeightedRow>> routed_rows(shape.num_experts);
  std::vector<WeightedRow> shared_rows;
  std::vector<reference::ExpertChoice> choices(shape.num_used);
  for (int row = 0; row < step().num_rows(); ++row) {
    const float* logits = row_at(router_logits.data(), row, op.router->spec().num_outputs());
    reference::choose_experts(std::span(logits, shape.num_experts), choices);
    for (const reference::ExpertChoice& choice : choices) {
      const float scale = op.expert_scales != nullptr ? op.expert_scales[choice.expert] : 1;
      routed_rows[choice.expert].push_back({row, choice.weight * scale});
    }
    if (shape.shared_width > 0) shared_rows.push_back({row, reference::sigmoid(logits[shape.num_experts])});
  }

  std::vector<float> sums(static_cast<size_t>(step().num_rows()) * width);
  const auto add_expert = [&](const Matrix& gate_up, const Matrix& down, int expert,
                              std::span<const WeightedRow> rows) {
    std::vector<float> x;
    std::vector<int> step_rows;
    for (const WeightedRow& it : rows) {
      x.insert(x.end(), row_at(input, it.row, width), row_at(input, it.row + 1, width));
      step_rows.push_back(it.row);
    }
    const bool is_shared = &down == op.shared_down;
    const std::vector<float> hidden =
        multiply(gate_up, is_shared ? adapters.shared_gate_up : adapters.gate_up, expert,
                 reference::expert_bias(op.gate_up_bias, expert, 2 * shape.expert_width), x, step_rows);
    const std::vector<float> y = multiply(down, is_shared ? adapters.shared_down : adapters.down, expert,
                                          reference::expert_bias(op.down_bias, expert, width), hidden, step_rows);
    for (size_t i = 0; i < rows.size(); ++i) {
      reference::add_scaled(row_at(sums.data(), rows[i].row, width), rows[i].weight, &y[i * width], width);
    }
  };
  for (int expert = 0; expert < shape.num_experts; ++expert)
    add_expert(*op.gate_up, *op.down, expert, routed_rows[expert]);
  if (shape.shared_width > 0) add_expert(*op.shared_gate_up, *op.shared_down, 0, shared_rows);
  add_to_stream(sums.data(), op.stream, width);
}

}  // namespace outrider::kernels
