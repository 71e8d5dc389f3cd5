#include "server/cli/bench_limits.h"

#include <algorithm>
#include <cmath>

namespace outrider::cli {
namespace {

using namespace engine;

class CostCounter {
 public:
  CostCounter(const ModelDescription& model, const Plan& plan, StepShape shape)
      : model_(model),
        plan_(plan),
        shape_(shape),
        num_rows_(static_cast<double>(shape.num_runs) * shape.rows_per_run + shape.num_drafts),
        rows_per_run_(shape.rows_per_run + shape.num_drafts / shape.num_runs) {}

  StepCost count() {
    for (const LayerDescription& layer : model_.layers) {
      std::visit([this](const auto& block) { add(block); }, layer.mixer);
      std::visit([this](const auto& block) { add(block); }, layer.feed_forward);
      if (layer.layer_input) {
        add_product(layer.layer_input->gate.matrix, num_rows_);
        add_product(layer.layer_input->output.matrix, num_rows_);
      }
    }
    if (model_.layer_inputs) add_product(model_.layer_inputs->projection.matrix, num_rows_);
    add_product(model_.head.matrix, shape_.num_runs + shape_.num_drafts);
    return cost_;
  }

 private:
  // `num_copies` is how many of the matrix's experts are read.
  void add_product(MatrixId matrix, double num_rows, double num_copies = 1) {
    const kernels::MatrixSpec& spec = model_.spec(matrix);
    for (const kernels::MatrixPart& part : spec.parts) {
      const int64_t num_values = int64_t{part.num_outputs} * spec.num_inputs;
      cost_.num_bytes += num_copies * static_cast<double>(dtype_bytes(part.type, num_values));
      cost_.num_flops += 2 * num_rows * static_cast<double>(num_values);
    }
  }

  void add(const AttentionBlock& block) {
    add_product(block.input.matrix, num_rows_);
    add_product(block.output.matrix, num_rows_);
    const size_t page_bytes =
        block.has_ring() ? plan_.slots.layer_bytes / kernels::ring_pages(block.shape) : plan_.pages.layer_bytes;
    const double token_bytes = static_cast<double>(page_bytes) / kernels::kPageTokens;
    const int num_keys = shape_.first_position + rows_per_run_;
    const int window = block.has_ring() ? block.shape.ring_window : num_keys;
    double mean_keys = 0;
    for (int seen = shape_.first_position + 1; seen <= num_keys; ++seen) mean_keys += std::min(seen, window);
    mean_keys /= rows_per_run_;
    cost_.num_bytes += token_bytes * shape_.num_runs * std::min(num_keys, window + rows_per_run_ - 1);
    cost_.num_flops += 4 * num_rows_ * mean_keys * block.shape.output_width();
  }

  void add(const DeltaNetBlock& block) {
    add_product(block.input.matrix, num_rows_);
    add_product(block.output.matrix, num_rows_);
    // The matrices alone: a slot also has room for the longest draft, which few steps touch.
    const double head_bytes = static_cast<double>(block.shape.head_size) * block.shape.head_size * sizeof(float);
    cost_.num_bytes += 2.0 * shape_.num_runs * block.shape.num_value_heads * head_bytes;
  }

  void add(const DenseBlock& block) {
    add_product(block.gate_up.matrix, num_rows_);
    add_product(block.down.matrix, num_rows_);
  }

  void add(const ExpertsBlock& block) {
    const double num_experts = block.shape.num_experts;
    const double num_touched = num_experts * (1 - std::pow(1 - block.shape.num_used / num_experts, num_rows_));
    add_product(block.router, num_rows_);
    add_product(block.gate_up, num_rows_ * block.shape.num_used, num_touched);
    add_product(block.down, num_rows_ * block.shape.num_used, num_touched);
    if (block.shared_gate_up) add_product(*block.shared_gate_up, num_rows_);
    if (block.shared_down) add_product(*block.shared_down, num_rows_);
    if (block.branch) add(block.branch->dense);
  }

  const ModelDescription& model_;
  const Plan& plan_;
  StepShape shape_;
  double num_rows_;
  int rows_per_run_;  // drafts included, rounded down
  StepCost cost_;
};

}  // namespace

StepCost step_cost(const ModelDescription& model, const Plan& plan, StepShape shape) {
  return CostCounter(model, plan, shape).count();
}

double least_seconds(StepCost cost, const kernels::DeviceInfo& device) {
  return std::max(device.peak_bytes_per_second > 0 ? cost.num_bytes / device.peak_bytes_per_second : 0,
                  device.peak_flops > 0 ? cost.num_flops / device.peak_flops : 0);
}

}  // namespace outrider::cli
