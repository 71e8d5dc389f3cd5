// Cases for project and project_into_stream.
#include <algorithm>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

using enum DType;

struct ProductCase {
  MatrixSpec spec;
  Schedule schedule;
  bool has_bias = false;
  bool has_tap = false;
  bool replaces = false;
  Branch branch;
};

struct ProductData {
  ProductData(Trial& trial, const ProductCase& tested)
      : weights(trial.matrix(tested.spec)),
        inputs(trial.random().activations(kNumSamples, tested.spec.num_inputs, row_scales)),
        bias(trial.random().normals(tested.has_bias ? tested.spec.num_outputs() : 0, 0, 0.5F)),
        limits{.max_rows = tested.schedule.max_rows(), .max_matrix_inputs = tested.spec.num_inputs} {}

  // A factor of 1000 apart, to catch a scale that is shared between rows.
  std::vector<float> row_scales{1, 0.02F, 20};
  RandomMatrix weights;
  Table inputs;
  std::vector<float> bias;
  StepLimits limits;
};

void check_project(Trial& trial, const ProductCase& tested) {
  const ProductData data(trial, tested);
  const int width = tested.spec.num_outputs();
  check_row_op(trial, kNumSamples, tested.schedule, product_tolerance(tested.spec), [&](Rig& rig) -> RowOp {
    rig.prepare(data.limits, tested.schedule.launch);
    const Matrix* matrix = &rig.load(data.weights);
    const float* bias = rig.constants(data.bias);
    const Buffer input = rig.activation_buffer(tested.spec.num_inputs);
    const Buffer output = rig.activation_buffer(padded_width(width));
    return [=, &rig, &data](const std::vector<int>& picks) -> std::vector<Output> {
      const auto num_rows = static_cast<int>(picks.size());
      rig.write(input, data.inputs.pick(picks));
      rig.poison(output, num_rows);
      rig.run_step(fresh_runs({num_rows}),
                   [&] { rig.backend().project(*matrix, bias, input.activations(), output.activations()); });
      return {{"output", rig.read(output, num_rows).columns(0, width)}};
    };
  });
}

void check_into_stream(Trial& trial, const ProductCase& tested) {
  ProductData data(trial, tested);
  const int width = tested.spec.num_outputs();
  const RandomBranch branch(trial.random(), tested.branch, width);
  data.limits.norm_branch_width = branch.norm_branch_width();
  const Table residuals = trial.random().activations(kNumSamples, width, data.row_scales);
  const std::vector<float> norm_weight = trial.random().normals(width, 1, 0.2F);
  check_row_op(trial, kNumSamples, tested.schedule, product_tolerance(tested.spec), [&](Rig& rig) -> RowOp {
    rig.prepare(data.limits, tested.schedule.launch);
    const Matrix* matrix = &rig.load(data.weights);
    const float* bias = rig.constants(data.bias);
    const Buffer input = rig.activation_buffer(tested.spec.num_inputs);
    StreamBuffers buffers = rig.stream_buffers(norm_weight, tested.has_tap);
    buffers.stream.replaces = tested.replaces;
    branch.set_up(rig, buffers.stream);
    return [=, &rig, &data, &residuals](const std::vector<int>& picks) {
      const auto num_rows = static_cast<int>(picks.size());
      rig.write(input, data.inputs.pick(picks));
      rig.write(buffers.residual, residuals.pick(picks));
      if (buffers.stream.replaces) rig.poison(buffers.residual, num_rows);
      rig.poison(buffers.normed, num_rows);
      rig.run_step(fresh_runs({num_rows}),
                   [&] { rig.backend().project_into_stream(*matrix, bias, input.activations(), buffers.stream); });
      return read_stream(rig, buffers, num_rows);
    };
  });
}

MatrixSpec plain(DType type, int num_outputs, int num_inputs) { return {{{type, num_outputs}}, num_inputs}; }

MatrixSpec gated(DType gate, DType up, int num_outputs, int num_inputs, Activation activation = Activation::kSilu) {
  return {.parts = {{gate, num_outputs}, {up, num_outputs}},
          .num_inputs = num_inputs,
          .gated = true,
          .activation = activation};
}

void add_type_cases(std::vector<Case>& cases, const DTypeInfo& info) {
  const DType type = info.type;
  const std::string name = type_name(type);
  const bool whole_spans = info.block_values == 256;
  const int narrow = whole_spans ? 256 : 96;
  const int ragged = whole_spans ? 768 : 576;
  add_case(cases, "project/" + name, Size::kSmall, check_project, {plain(type, 203, ragged), few_sizes(), true});
  add_case(cases, "project/" + name + "-narrow", Size::kSmall, check_project, {plain(type, 72, narrow), few_sizes()});
  add_case(cases, "project/" + name + "-every-size", Size::kLarge, check_project,
           {plain(type, 650, 1280), every_size()});
  add_case(cases, "project/" + name + "-long-rows", Size::kLarge, check_project,
           {plain(type, 136, 8448), every_size(), true});
  add_case(cases, "gated/" + name, Size::kSmall, check_project, {gated(type, type, 200, ragged), few_sizes()});
  add_case(cases, "gated/" + name + "-every-size", Size::kLarge, check_project,
           {gated(type, type, 328, 2304), every_size()});
  add_case(cases, "into-stream/" + name + "-every-size", Size::kLarge, check_into_stream,
           {plain(type, 576, whole_spans ? 2816 : 2848), every_size(), type != kQ4_K});
}

void add_model_cases(std::vector<Case>& cases, const ModelShape& model) {
  const std::string name = model.name;
  const int kv_width = model.attention.num_kv_heads * model.attention.head_size;
  const DeltaNetShape& delta = model.delta_net;
  for (const DType type : kModelTypes) {
    const MatrixSpec attention{{{kQ4_K, model.attention.query_width()}, {kQ4_K, kv_width}, {type, kv_width}},
                               model.width};
    const MatrixSpec delta_net{{{type, delta.conv_channels()},
                                {kQ4_K, delta.output_width()},
                                {kQ4_K, delta.num_value_heads},
                                {kQ4_K, delta.num_value_heads}},
                               model.width};
    add_case(cases, "project/" + name + "-attention-" + type_name(type), Size::kLarge, check_project,
             {attention, model_sizes()});
    add_case(cases, "project/" + name + "-delta-net-" + type_name(type), Size::kLarge, check_project,
             {delta_net, model_sizes()});
  }
  // Attention and the delta net have outputs of one width in both models.
  add_case(cases, "into-stream/" + name + "-mixer", Size::kLarge, check_into_stream,
           {plain(kQ4_K, model.width, delta.output_width()), model_sizes()});
}

// Gemma's products: gated by GELU, and normed on their way into the stream.
void add_branch_cases(std::vector<Case>& cases) {
  for (const auto& [name, activation] : {std::pair{"gelu", Activation::kGelu}, {"clamped", Activation::kClampedSilu}}) {
    add_case(cases, formatted("gated/%s", name), Size::kSmall, check_project,
             {gated(kF16, kF16, 200, 96, activation), few_sizes()});
    add_case(cases, formatted("gated/%s-two-types", name), Size::kLarge, check_project,
             {gated(kF16, kBF16, 328, 576, activation), every_size()});
  }
  add_case(cases, "gated/gemma-31b", Size::kLarge, check_project,
           {gated(kQ4_K, kQ4_K, 21'504, 5376, Activation::kGelu), model_sizes()});
  const auto add = [&](const std::string& name, Size size, const ProductCase& tested) {
    add_case(cases, "into-stream/" + name, size, check_into_stream, tested);
  };
  add("branch-norm", Size::kSmall,
      {.spec = plain(kQ8_0, 200, 96), .schedule = few_sizes(), .has_bias = true, .branch = {.has_norm = true}});
  add("branch-gain-scale", Size::kSmall,
      {.spec = plain(kQ4_K, 256, 512), .schedule = few_sizes(), .branch = {.gain = 3, .has_scale = true}});
  add("branch-tap-replayed", Size::kSmall,
      {.spec = plain(kQ4_K, 256, 512), .schedule = replayed_sizes(), .has_tap = true, .branch = kNormedBranch});
  add("branch-replaces-every-size", Size::kLarge,
      {.spec = plain(kQ8_0, 2816, 2112), .schedule = every_size(), .replaces = true, .branch = {.has_norm = true}});
  add("branch-gemma-31b", Size::kLarge,
      {.spec = plain(kQ6_K, 5376, 21'504), .schedule = model_sizes(), .branch = kNormedBranch});
}

}  // namespace

void add_product_cases(std::vector<Case>& cases) {
  for (const DTypeInfo& info : kDTypes) add_type_cases(cases, info);

  const MatrixSpec mixed{{{kQ6_K, 264}, {kQ4_K, 128}, {kF32, 6}, {kQ8_0, 6}}, 512};
  const MatrixSpec ragged{{{kQ4_0, 77}, {kBF16, 130}, {kF16, 1}}, 96};
  add_case(cases, "project/stacked-mixed", Size::kSmall, check_project, {mixed, few_sizes(), true});
  add_case(cases, "project/stacked-ragged", Size::kSmall, check_project, {ragged, few_sizes(), true});
  add_case(cases, "project/stacked-tables", Size::kSmall, check_project,
           {{{{kIQ4_XS, 130}, {kIQ4_NL, 64}, {kIQ3_S, 6}, {kIQ2_S, 72}}, 512}, few_sizes()});
  add_case(cases, "project/stacked-every-size", Size::kLarge, check_project, {mixed, every_size()});
  add_case(cases, "project/40-inputs", Size::kSmall, check_project, {plain(kF32, 72, 40), few_sizes()});
  add_case(cases, "project/replayed", Size::kSmall, check_project, {mixed, replayed_sizes(), true});
  add_case(cases, "gated/Q4_K-Q6_K", Size::kSmall, check_project, {gated(kQ4_K, kQ6_K, 200, 512), few_sizes()});
  add_case(cases, "gated/F16-Q8_0", Size::kLarge, check_project, {gated(kF16, kQ8_0, 328, 576), every_size()});
  add_case(cases, "gated/replayed", Size::kSmall, check_project, {gated(kQ4_K, kQ4_K, 128, 512), replayed_sizes()});
  add_case(cases, "into-stream/Q4_K", Size::kSmall, check_into_stream, {plain(kQ4_K, 256, 2048), few_sizes()});
  add_case(cases, "into-stream/Q8_0", Size::kSmall, check_into_stream, {plain(kQ8_0, 200, 96), few_sizes(), true});
  add_case(cases, "into-stream/replayed", Size::kSmall, check_into_stream, {plain(kQ6_K, 256, 768), replayed_sizes()});
  add_case(cases, "into-stream/tap", Size::kSmall, check_into_stream,
           {.spec = plain(kQ4_K, 256, 512), .schedule = replayed_sizes(), .has_tap = true});
  add_case(cases, "into-stream/replaces", Size::kSmall, check_into_stream,
           {.spec = plain(kQ8_0, 200, 2048), .schedule = few_sizes(), .has_bias = true, .replaces = true});
  add_case(cases, "into-stream/tap-replaces-every-size", Size::kLarge, check_into_stream,
           {.spec = plain(kQ4_K, 640, 2816), .schedule = every_size(), .has_tap = true, .replaces = true});
  add_case(cases, "into-stream/27b-five-taps-replaces", Size::kLarge, check_into_stream,
           {.spec = plain(kQ8_0, kDenseModel.width, 5 * kDenseModel.width),
            .schedule = {{1, 8, 40, 130}},
            .replaces = true});

  add_branch_cases(cases);
  for (const ModelShape& model : kModels) add_model_cases(cases, model);
  constexpr int kDenseFfnWidth = 17'408;
  add_case(cases, "gated/27b", Size::kLarge, check_project,
           {gated(kQ4_K, kQ4_K, kDenseFfnWidth, kDenseModel.width), model_sizes()});
  for (const DType type : kModelTypes) {
    add_case(cases, "into-stream/27b-down-" + type_name(type), Size::kLarge, check_into_stream,
             {plain(type, kDenseModel.width, kDenseFfnWidth), model_sizes()});
  }
}

}  // namespace outrider::kernels::selftest
