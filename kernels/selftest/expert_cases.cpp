#include <algorithm>
#include <optional>

#include "kernels/reference/dequantize.h"
#include "kernels/reference/math.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

using enum DType;

struct ExpertsCase {
  ExpertsShape shape;
  DType gate_up_type;
  DType down_type;
  Schedule schedule;
  std::optional<DType> shared_type;  // if it differs from the routed experts' types
  DType router_type = kF32;
  bool tied = false;  // a router of zeros, so that every row goes to the first experts
  bool has_tap = false;
  Activation activation = Activation::kSilu;
  bool has_biases = false;
  bool is_a_branch = false;  // with an input for the router, a scale for each expert, and a norm of the sum
};

MatrixSpec gate_up_spec(DType type, int num_outputs, int num_inputs, int num_experts, Activation activation) {
  return {{{type, num_outputs}, {type, num_outputs}}, num_inputs, num_experts, true, activation};
}

struct ExpertWeights {
  ExpertWeights(Trial& trial, DType gate_up_type, DType down_type, int width, int inner_width, int num_experts,
                Activation activation = Activation::kSilu)
      : gate_up(trial.matrix(gate_up_spec(gate_up_type, inner_width, width, num_experts, activation),
                             activation == Activation::kClampedSilu ? 4 : 1)),
        down(trial.matrix({{{down_type, width}}, inner_width, num_experts}, 2)) {}

  RandomMatrix gate_up;
  RandomMatrix down;
};

// Each is empty unless the case has it.
struct ExpertVectors {
  ExpertVectors(Random& random, const ExpertsCase& tested) {
    const ExpertsShape& shape = tested.shape;
    const int num_biased = tested.has_biases ? shape.num_experts : 0;
    router_bias = random.normals(num_biased, 0, 0.5F);
    gate_up_bias = random.normals(num_biased * 2 * shape.expert_width, 0, 1);
    down_bias = random.normals(num_biased * shape.width, 0, 8);
    scales = random.normals(tested.is_a_branch ? shape.num_experts : 0, 1, 0.3F);
  }

  std::vector<float> router_bias;
  std::vector<float> gate_up_bias;
  std::vector<float> down_bias;
  std::vector<float> scales;
};

void check_experts(Trial& trial, const ExpertsCase& tested) {
  constexpr int kSamples = 131;  // enough to reach nearly all of 256 experts
  const ExpertsShape& shape = tested.shape;
  MatrixSpec router_spec{{{tested.router_type, shape.num_experts}}, shape.width};
  const ExpertWeights routed(trial, tested.gate_up_type, tested.down_type, shape.width, shape.expert_width,
                             shape.num_experts, tested.activation);
  std::optional<ExpertWeights> shared;
  if (shape.shared_width > 0) {
    router_spec.parts.push_back({kF32, 1});
    shared.emplace(trial, tested.shared_type.value_or(tested.gate_up_type),
                   tested.shared_type.value_or(tested.down_type), shape.width, shape.shared_width, 1);
  }
  const RandomMatrix router = trial.matrix(router_spec, tested.tied ? 0 : 1);
  const ExpertVectors vectors(trial.random(), tested);
  const RandomBranch branch(trial.random(), {.has_norm = tested.is_a_branch}, shape.width);
  const Table routed_inputs =
      tested.tied ? trial.random().activations(kSamples, shape.width)
                  : inputs_without_near_ties(trial.random(), router, vectors.router_bias, shape, kSamples);
  const Table inputs = tested.is_a_branch ? trial.random().activations(kSamples, shape.width) : routed_inputs;
  const Table residuals = trial.random().activations(kSamples, shape.width, {0.2F});
  const std::vector<float> norm_weight = trial.random().normals(shape.width, 1, 0.2F);

  // A gated product and then a plain one.
  const Tolerance tolerance = product_tolerance(routed.down.spec()).times(3);
  check_row_op(trial, kSamples, tested.schedule, tolerance, [&](Rig& rig) -> RowOp {
    rig.prepare({.max_rows = tested.schedule.max_rows(),
                 .max_matrix_inputs = std::max({shape.width, shape.expert_width, shape.shared_width}),
                 .experts = shape,
                 .norm_branch_width = branch.norm_branch_width()},
                tested.schedule.launch);
    StreamBuffers buffers = rig.stream_buffers(norm_weight, tested.has_tap);
    branch.set_up(rig, buffers.stream);
    const Buffer router_input = tested.is_a_branch ? rig.activation_buffer(shape.width) : Buffer{};
    const ExpertsOp op{.shape = shape,
                       .router = &rig.load(router),
                       .gate_up = &rig.load(routed.gate_up),
                       .down = &rig.load(routed.down),
                       .shared_gate_up = shared ? &rig.load(shared->gate_up) : nullptr,
                       .shared_down = shared ? &rig.load(shared->down) : nullptr,
                       .stream = buffers.stream,
                       .router_input = router_input.activations(),
                       .router_bias = rig.constants(vectors.router_bias),
                       .gate_up_bias = rig.constants(vectors.gate_up_bias),
                       .down_bias = rig.constants(vectors.down_bias),
                       .expert_scales = rig.constants(vectors.scales)};
    return [=, &rig, &inputs, &routed_inputs, &residuals](const std::vector<int>& picks) {
      const auto num_rows = static_cast<int>(picks.size());
      rig.write(buffers.normed, inputs.pick(picks));
      if (router_input.data != nullptr) rig.write(router_input, routed_inputs.pick(picks));
      rig.write(buffers.residual, residuals.pick(picks));
      rig.run_step(fresh_runs({num_rows}), [&] { rig.backend().experts(op); });
      return read_stream(rig, buffers, num_rows);
    };
  });
}

}  // namespace

Table inputs_without_near_ties(Random& random, const RandomMatrix& router, std::span<const float> bias,
                               const ExpertsShape& shape, int num_rows) {
  constexpr float kLead = 0.06F;
  Table weights(shape.num_experts, shape.width);
  dequantize(router.spec().parts[0].type, router.rows()[0].data, weights.values);
  Table inputs;
  std::vector<float> logits(shape.num_experts);
  while (inputs.num_rows < num_rows) {
    const Table input = random.activations(1, shape.width);
    for (int expert = 0; expert < shape.num_experts; ++expert) {
      logits[expert] = reference::dot(weights.row(expert).data(), input.values.data(), shape.width);
      if (!bias.empty()) logits[expert] += bias[expert];
    }
    std::ranges::sort(logits, std::greater{});
    if (logits[shape.num_used - 1] - logits[shape.num_used] > kLead) inputs.append(input);
  }
  return inputs;
}

void add_expert_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const ExpertsCase& tested) {
    add_case(cases, "experts/" + name, size, check_experts, tested);
  };
  constexpr ExpertsShape kTiny{.width = 256, .num_experts = 8, .num_used = 2, .expert_width = 256, .shared_width = 256};
  add("shared", Size::kSmall, {kTiny, kQ4_K, kQ6_K, few_sizes()});
  add("no-shared", Size::kSmall, {{256, 6, 3, 256, 0}, kQ5_K, kQ4_K, few_sizes()});
  add("other-shared", Size::kSmall, {{256, 8, 2, 256, 96}, kQ4_K, kQ4_K, few_sizes(), kQ8_0});
  add("ragged-F32", Size::kSmall, {{96, 5, 2, 40, 72}, kF32, kF32, few_sizes()});
  add("replayed", Size::kSmall, {kTiny, kQ4_K, kQ4_K, replayed_sizes()});
  add("tap", Size::kSmall, {kTiny, kQ4_K, kQ4_K, few_sizes(), std::nullopt, kF32, false, true});
  add("tied-router", Size::kLarge, {kTiny, kQ4_K, kQ4_K, every_size(), std::nullopt, kF32, true});
  add("every-size", Size::kLarge, {{512, 40, 4, 256, 768}, kQ4_K, kQ6_K, every_size(), kQ5_K});
  add("ragged-Q4_0", Size::kLarge, {{576, 12, 1, 96, 0}, kQ4_0, kQ8_0, every_size()});
  add("low-bit", Size::kSmall, {kTiny, kIQ2_XS, kIQ3_XXS, few_sizes(), kIQ4_NL});
  add("low-bit-every-size", Size::kLarge, {{512, 12, 2, 256, 256}, kIQ4_XS, kQ2_K, every_size(), kQ5_1});
  add("BF16", Size::kLarge, {{320, 128, 8, 192, 0}, kBF16, kBF16, every_size(), std::nullopt, kBF16});
  for (const DType type : kModelTypes) {
    add("35b-a3b-" + type_name(type), Size::kLarge,
        {{kExpertModel.width, 256, 8, 512, 512}, kQ4_K, type, model_sizes()});
  }
  const auto add_biased = [&](const std::string& name, Size size, ExpertsCase tested) {
    tested.activation = Activation::kClampedSilu;
    tested.has_biases = true;
    add(name, size, tested);
  };
  add_biased("biased", Size::kSmall, {{96, 5, 2, 40, 0}, kF16, kF16, few_sizes()});
  add_biased("biased-replayed", Size::kSmall, {{320, 8, 4, 96, 0}, kMXFP4, kMXFP4, replayed_sizes()});
  add_biased("biased-gpt-oss-20b", Size::kLarge, {{2880, 32, 4, 2880, 0}, kMXFP4, kMXFP4, model_sizes()});
  const auto add_branch = [&](const std::string& name, Size size, ExpertsCase tested) {
    tested.activation = Activation::kGelu;
    tested.is_a_branch = true;
    add(name, size, tested);
  };
  add_branch("branch", Size::kSmall, {{96, 5, 2, 40, 0}, kF16, kF16, few_sizes()});
  add_branch("branch-replayed", Size::kSmall, {{256, 8, 3, 96, 0}, kQ4_K, kQ8_0, replayed_sizes()});
  add_branch("branch-gemma-26b-a4b", Size::kLarge, {{2816, 128, 8, 704, 0}, kQ4_K, kQ8_0, model_sizes()});
  // An expert's tile grows with the step.
  add("35b-a3b-prefill", Size::kLarge,
      {{kExpertModel.width, 256, 8, 512, 512}, kQ4_K, kQ6_K, {{1024, 2048, 3072, 4096}}});
}

}  // namespace outrider::kernels::selftest
