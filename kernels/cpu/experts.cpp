// Rows are grouped by expert, so that each expert in use is read once.
#include "kernels/cpu/cpu_backend.h"

namespace outrider::kernels::cpu {

void CpuBackend::route(const ExpertsOp& op) {
  const ExpertsShape& shape = op.shape;
  const int num_rows = step().num_rows();
  const int router_width = op.router->spec().num_outputs();
  const Activations input = op.router_input.data != nullptr ? op.router_input : op.stream.normed;
  multiply_rows(*op.router, op.router_bias, floats(input), step_rows(), workspace_.router_logits, router_width,
                /*weights=*/nullptr, op.adapters != nullptr ? op.adapters->router : nullptr);

  const size_t num_pairs = static_cast<size_t>(num_rows) * shape.num_used;
  routing_.choices.resize(num_pairs);
  routing_.shared_weights.resize(num_rows);
  for_ranges(num_rows, kInvariantRows, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      const float* logits = row_at(workspace_.router_logits, row, router_width);
      reference::choose_experts(std::span(logits, shape.num_experts),
                                std::span(row_at(routing_.choices.data(), row, shape.num_used), shape.num_used));
      if (shape.shared_width > 0) routing_.shared_weights[row] = reference::sigmoid(logits[shape.num_experts]);
    }
  });

  // A counting sort. Each end begins as its expert's start, and moves up as the pairs are placed.
  routing_.ends.assign(shape.num_experts, 0);
  for (const reference::ExpertChoice& choice : routing_.choices) ++routing_.ends[choice.expert];
  std::exclusive_scan(routing_.ends.begin(), routing_.ends.end(), routing_.ends.begin(), 0);
  routing_.rows.resize(num_pairs);
  routing_.weights.resize(num_pairs);
  for (size_t pair = 0; pair < num_pairs; ++pair) {
    const auto [expert, weight] = routing_.choices[pair];
    const int place = routing_.ends[expert]++;
    routing_.rows[place] = static_cast<int>(pair / shape.num_used);
    routing_.weights[place] = op.expert_scales != nullptr ? weight * op.expert_scales[expert] : weight;
  }
}

// Each thread owns columns of the residual and takes the experts in order, which fixes the order of a row's sum.
void CpuBackend::add_down_products(std::span<Product> products, const float* hidden, int num_hidden_rows,
                                   const MatrixAdapters* adapters) {
  const PackedMatrix& matrix = *products.front().matrix;
  const ProductInput input = input_for(matrix, hidden, first_rows(num_hidden_rows));
  for (Product& product : products) {
    product.input = input;
    product.terms = reduce_rows(matrix, adapters, product.expert, {hidden, product.input_rows, product.output_rows},
                                product.input_rows.front());
  }
  for_ranges(matrix.num_strips(), 1, [&](int first, int end) {
    for (const Product& product : products) multiply_strips(product, first, end);
  });
}

void CpuBackend::experts(const ExpertsOp& op) {
  const ExpertsShape& shape = op.shape;
  const int num_rows = step().num_rows();
  if (num_rows == 0) return;
  route(op);

  const ExpertAdapters adapters = op.adapters != nullptr ? *op.adapters : ExpertAdapters{};
  const bool has_shared = shape.shared_width > 0;
  const bool shared_is_quantized = has_shared && packed(*op.shared_gate_up).has_quantized_part();
  const ProductInput input =
      input_for(packed(shared_is_quantized ? *op.shared_gate_up : *op.gate_up), floats(op.stream.normed), step_rows());
  const bool sums_apart = reference::changes_branch(op.stream);
  float* sums = sums_apart ? workspace_.branch : op.stream.residual;
  if (sums_apart) std::fill(sums, row_at(sums, num_rows, shape.width), 0.0F);
  gate_up_products_.clear();
  down_products_.clear();
  // Lists the two products of an expert whose rows go through `hidden`, from its row `first_hidden` on.
  const auto add_expert = [&](const Matrix& gate_up, const Matrix& down, int expert, std::span<const int> rows,
                              const float* weights, float* hidden, int first_hidden) {
    const std::span<const int> hidden_rows = std::span(counting_).subspan(first_hidden, rows.size());
    gate_up_products_.push_back({.matrix = &packed(gate_up),
                                 .expert = expert,
                                 .bias = reference::expert_bias(op.gate_up_bias, expert, 2 * shape.expert_width),
                                 .input = input,
                                 .input_rows = rows,
                                 .output = hidden,
                                 .output_width = down.spec().num_inputs,
                                 .output_rows = hidden_rows.data()});
    down_products_.push_back({.matrix = &packed(down),
                              .expert = expert,
                              .bias = reference::expert_bias(op.down_bias, expert, shape.width),
                              .input_rows = hidden_rows,
                              .output = sums,
                              .output_width = shape.width,
                              .output_rows = rows.data(),
                              .weights = weights});
  };
  for (int expert = 0, first = 0; expert < shape.num_experts; first = routing_.ends[expert++]) {
    if (routing_.ends[expert] == first) continue;
    add_expert(*op.gate_up, *op.down, expert, std::span(routing_.rows).subspan(first, routing_.ends[expert] - first),
               &routing_.weights[first], workspace_.expert_hidden, first);
  }
  const size_t num_routed = down_products_.size();
  if (has_shared) {
    add_expert(*op.shared_gate_up, *op.shared_down, 0, step_rows(), routing_.shared_weights.data(),
               workspace_.shared_hidden, 0);
  }

  for (size_t i = 0, first_row = 0; i < gate_up_products_.size(); ++i) {
    Product& product = gate_up_products_[i];
    product.terms =
        reduce_rows(*product.matrix, i < num_routed ? adapters.gate_up : adapters.shared_gate_up, product.expert,
                    {input.values, product.input_rows, product.input_rows.data()}, first_row);
    first_row += product.input_rows.size();
  }

  // Experts have unequal numbers of rows, so each is cut in several tasks even when there are many.
  const auto num_products = static_cast<int>(gate_up_products_.size());
  const int num_shares = std::max(4, kTasksPerThread * num_threads() / num_products);
  pool().for_each(num_products * num_shares, [&](int task) {
    const Product& product = gate_up_products_[num_products - 1 - task / num_shares];  // the shared expert first
    const int share = task % num_shares;
    const int count = product.matrix->num_strips();
    multiply_strips(product, count * share / num_shares, count * (share + 1) / num_shares);
  });
  add_down_products(std::span(down_products_).first(num_routed), workspace_.expert_hidden, num_rows * shape.num_used,
                    adapters.down);
  if (has_shared) {
    add_down_products(std::span(down_products_).last(1), workspace_.shared_hidden, num_rows, adapters.shared_down);
  }
  if (sums_apart) return add_to_stream(sums, op.stream, shape.width);
  normalize(op.stream, shape.width);
}

}  // namespace outrider::kernels::cpu
