// Cases for add_to_stream, activate and mix_layer_inputs.
#include <algorithm>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

struct AdditionCase {
  int width;
  Schedule schedule;
  Branch branch;
  bool has_tap = false;
};

void check_addition(Trial& trial, const AdditionCase& tested) {
  // Before a norm, a branch may be far beyond what FP16 holds.
  Table branches = trial.random().activations(kNumSamples, tested.width, {1, 0.02F, 20});
  for (float& value : branches.row(2)) value *= tested.branch.has_norm ? 1e5F : 1;
  const Table residuals = trial.random().activations(kNumSamples, tested.width);
  const std::vector<float> norm_weight = trial.random().normals(tested.width, 1, 0.2F);
  const RandomBranch branch(trial.random(), tested.branch, tested.width);
  check_row_op(trial, kNumSamples, tested.schedule, kProductTolerance.unquantized(), [&](Rig& rig) -> RowOp {
    rig.prepare({.max_rows = tested.schedule.max_rows(), .norm_branch_width = branch.norm_branch_width()},
                tested.schedule.launch);
    const Buffer rows = rig.stream_buffers(norm_weight).residual;
    StreamBuffers buffers = rig.stream_buffers(norm_weight, tested.has_tap);
    branch.set_up(rig, buffers.stream);
    return [=, &rig, &branches, &residuals](const std::vector<int>& picks) {
      const auto num_rows = static_cast<int>(picks.size());
      rig.write(rows, branches.pick(picks));
      rig.write(buffers.residual, residuals.pick(picks));
      rig.poison(buffers.normed, num_rows);
      rig.run_step(fresh_runs({num_rows}),
                   [&] { rig.backend().add_to_stream(rows.floats(), buffers.stream, rows.width); });
      return read_stream(rig, buffers, num_rows);
    };
  });
}

struct ActivationCase {
  Activation activation;
  int width;
  Schedule schedule;
  bool has_factors = true;  // the second of three slices
};

void check_activation(Trial& trial, const ActivationCase& tested) {
  const Table gates = trial.random().activations(kNumSamples, tested.width, {1, 3, 50});
  const Table factors = trial.random().activations(kNumSamples, 3 * tested.width, {1, 5});
  check_row_op(trial, kNumSamples, tested.schedule, kProductTolerance.unquantized(), [&](Rig& rig) -> RowOp {
    rig.prepare({.max_rows = tested.schedule.max_rows()}, tested.schedule.launch);
    const Buffer rows = rig.activation_buffer(tested.width);
    const Buffer slices = rig.activation_buffer(factors.width);
    const ActivateOp op{
        .activation = tested.activation,
        .rows = rows.activations(),
        .width = tested.width,
        .factors = {tested.has_factors ? slices.data + dtype_bytes(slices.type, tested.width) : nullptr},
        .factor_stride = tested.has_factors ? slices.width : 0};
    return [=, &rig, &gates, &factors](const std::vector<int>& picks) -> std::vector<Output> {
      const auto num_rows = static_cast<int>(picks.size());
      rig.write(rows, gates.pick(picks));
      rig.write(slices, factors.pick(picks));
      rig.run_step(fresh_runs({num_rows}), [&] { rig.backend().activate(op); });
      return {{"rows", rig.read(rows, num_rows)}};
    };
  });
}

struct LayerInputsCase {
  DType type;
  int slice_width;
  int num_slices;
  Schedule schedule;
};

void check_layer_inputs(Trial& trial, const LayerInputsCase& tested) {
  constexpr int kNumTokens = 203;
  const int width = tested.slice_width * tested.num_slices;
  const RandomMatrix table = trial.matrix({{{tested.type, kNumTokens}}, width}, 2);
  // The smallest rows feel the gain, through the norm's epsilon.
  const Table projections = trial.random().activations(kNumSamples, width, {1, 0.02F, 200});
  const std::vector<float> norm_weight = trial.random().normals(tested.slice_width, 1, 0.2F);
  std::vector<TokenId> tokens{0, kNumTokens - 1};
  while (tokens.size() < kNumSamples) tokens.push_back(trial.random().below(kNumTokens));
  check_row_op(trial, kNumSamples, tested.schedule, kProductTolerance.unquantized(), [&](Rig& rig) -> RowOp {
    rig.prepare({.max_rows = tested.schedule.max_rows(), .max_matrix_inputs = width, .vocab_size = kNumTokens},
                tested.schedule.launch);
    const Buffer rows = rig.activation_buffer(width);
    const LayerInputsOp op{.table = &rig.load(table),
                           .rows = rows.activations(),
                           .slice_width = tested.slice_width,
                           .projection_gain = 0.025F,
                           .norm_weight = rig.constants(norm_weight),
                           .epsilon = kEpsilon};
    return [=, &rig, &projections](const std::vector<int>& picks) -> std::vector<Output> {
      const auto num_rows = static_cast<int>(picks.size());
      StepLayout layout = fresh_runs({num_rows});
      std::ranges::transform(picks, layout.tokens.begin(), [&](int pick) { return tokens[pick]; });
      rig.write(rows, projections.pick(picks));
      rig.run_step(layout, [&] { rig.backend().mix_layer_inputs(op); });
      return {{"rows", rig.read(rows, num_rows)}};
    };
  });
}

}  // namespace

void add_elementwise_cases(std::vector<Case>& cases) {
  using enum Activation;
  add_case(cases, "add-to-stream/plain", Size::kSmall, check_addition, {200, few_sizes()});
  add_case(cases, "add-to-stream/branch-tap", Size::kSmall, check_addition,
           {256, replayed_sizes(), kNormedBranch, true});
  add_case(cases, "add-to-stream/gemma-26b-a4b", Size::kLarge, check_addition, {2816, model_sizes(), kNormedBranch});
  add_case(cases, "activate/silu", Size::kSmall, check_activation, {kSilu, 40, few_sizes()});
  add_case(cases, "activate/gelu", Size::kSmall, check_activation, {kGelu, 256, replayed_sizes()});
  add_case(cases, "activate/clamped", Size::kSmall, check_activation, {kClampedSilu, 72, few_sizes()});
  add_case(cases, "activate/exact-gelu-alone", Size::kSmall, check_activation, {kExactGelu, 1544, few_sizes(), false});
  add_case(cases, "layer-inputs/BF16", Size::kSmall, check_layer_inputs, {DType::kBF16, 40, 5, few_sizes()});
  add_case(cases, "layer-inputs/Q8_0", Size::kSmall, check_layer_inputs, {DType::kQ8_0, 64, 7, replayed_sizes()});
  add_case(cases, "layer-inputs/gemma-e4b", Size::kLarge, check_layer_inputs, {DType::kQ5_K, 256, 42, model_sizes()});
}

}  // namespace outrider::kernels::selftest
