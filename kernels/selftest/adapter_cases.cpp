// Cases for project_adapted, and for experts with adapters.
#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>

#include "kernels/adapter_ops.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

using enum DType;
using AdaptedKind = AdaptedProductOp::Kind;

constexpr int kNumAdapters = 3;
// Sample i has these scales, number i % 5.
constexpr std::array<std::array<float, kNumAdapters>, 5> kAdapterScales{
    {{0, 0, 0}, {1, 0, 0}, {0, -0.5F, 0}, {0.7F, 0.4F, 1}, {0, 0, 2}}};

// One matrix and its adapters. The last adapter is only on the first part, and the third part has none.
class AdaptedWeights {
 public:
  AdaptedWeights(Trial& trial, const MatrixSpec& spec, bool is_table = false) : weights_(trial.matrix(spec)) {
    for (size_t i = 0; i < spec.parts.size(); ++i) {
      const int num_inputs = is_table ? spec.num_outputs() : spec.num_inputs;
      const int num_outputs = is_table ? spec.num_inputs : spec.parts[i].num_outputs;
      const float factor = 0.2F / std::sqrt(static_cast<float>(spec.num_inputs));
      std::vector<RankGroup> groups{{0, factor}, {1, 2 * factor}, {1, 2 * factor}, {2, factor}};
      groups.resize(i == 0 ? 4 : i == 2 ? 0 : 3);
      const int num_rows = spec.num_experts * static_cast<int>(groups.size()) * kGroupRanks;
      parts_.push_back({groups, trial.random().activations(num_rows, padded_width(num_inputs)),
                        trial.random().activations(num_rows, padded_width(num_outputs))});
    }
  }

  [[nodiscard]] const RandomMatrix& weights() const { return weights_; }

  [[nodiscard]] MatrixAdapters load_adapters(Rig& rig) const {
    MatrixAdapters adapters;
    for (size_t i = 0; i < parts_.size(); ++i) {
      const auto& [groups, a, b] = parts_[i];
      if (groups.empty()) continue;
      adapters.parts[i] = {static_cast<int>(groups.size()),
                           reinterpret_cast<const RankGroup*>(rig.upload(std::as_bytes(std::span(groups)))),
                           rig.constant_rows(a).data, rig.constant_rows(b).data};
    }
    return adapters;
  }

 private:
  struct Part {
    std::vector<RankGroup> groups;
    Table a;
    Table b;
  };

  RandomMatrix weights_;
  std::vector<Part> parts_;
};

StepLimits adapted_limits(const Schedule& schedule, int max_inputs, int max_outputs) {
  return {.max_rows = schedule.max_rows(),
          .max_runs = schedule.max_rows(),
          .max_outputs = schedule.max_rows(),
          .max_matrix_inputs = max_inputs,
          .num_adapters = kNumAdapters,
          .max_adapter_ranks = 10 * kGroupRanks,
          .max_adapted_outputs = max_outputs};
}

// Neighbouring rows with the same scales share a run. Slots and output rows count backwards.
StepLayout adapted_step(const std::vector<int>& picks, bool has_outputs) {
  std::vector<int> lengths;
  std::vector<float> scales;
  for (size_t row = 0; row < picks.size(); ++row) {
    const auto& own = kAdapterScales[picks[row] % kAdapterScales.size()];
    if (row == 0 || own != kAdapterScales[picks[row - 1] % kAdapterScales.size()]) {
      lengths.push_back(0);
      scales.insert(scales.end(), own.begin(), own.end());
    }
    ++lengths.back();
  }
  StepLayout layout = fresh_runs(lengths);
  for (Run& run : layout.runs) run.slot = static_cast<int>(lengths.size()) - 1 - run.slot;
  layout.tokens = picks;
  layout.adapter_scales = scales;
  for (int row = layout.num_rows() - 1; has_outputs && row >= 0; --row) layout.output_rows.push_back(row);
  return layout;
}

// Runs the op with its adapters, or its plain counterpart.
using SwitchedOp = std::function<std::vector<Output>(const std::vector<int>& picks, bool is_adapted)>;

// Besides the usual checks: rows without scales get the plain op's bits, and all others do not.
void check_adapted(Trial& trial, const Schedule& schedule, const Tolerance& tolerance,
                   const std::function<SwitchedOp(Rig&)>& set_up) {
  check_row_op(trial, kNumSamples, schedule, tolerance, [&](Rig& rig) -> RowOp {
    return [op = set_up(rig)](const std::vector<int>& picks) { return op(picks, true); };
  });
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    const SwitchedOp op = set_up(rig);
    const std::vector<int> picks = counting(0, kInvariantRows);
    const std::vector<Output> adapted = op(picks, true);
    const std::vector<Output> plain = op(picks, false);
    for (const int row : picks) {
      if (row % kAdapterScales.size() != 0) {
        if (!std::ranges::equal(adapted[0].table.row(row), plain[0].table.row(row))) continue;
        verdict.failures.push_back(formatted("the adapters did not change row %d", row));
      }
      for (size_t i = 0; i < plain.size(); ++i) {
        verdict.expect_same_bits(formatted("%s of row %d, with and without adapters", plain[i].name.c_str(), row),
                                 adapted[i].table.slice(row, 1), plain[i].table.slice(row, 1));
      }
    }
  });
}

struct AdaptedCase {
  AdaptedKind kind;
  MatrixSpec spec;
  Schedule schedule;
  bool has_branch_norm = false;
};

void run_plain(Backend& backend, const AdaptedProductOp& op) {
  switch (op.kind) {
    case AdaptedKind::kEmbed:
      return backend.embed(*op.matrix, op.stream);
    case AdaptedKind::kProject:
      return backend.project(*op.matrix, op.bias, op.input, op.output);
    case AdaptedKind::kProjectIntoStream:
      return backend.project_into_stream(*op.matrix, op.bias, op.input, op.stream);
    case AdaptedKind::kProjectLogits:
      return backend.project_logits(*op.matrix, op.bias, op.input, op.logits);
  }
}

// Sampling may overwrite the logits, so they are read first.
Table finish_with_logits(Rig& rig, const Buffer& logits, int num_rows) {
  std::vector<int> backwards = counting(0, num_rows);
  std::ranges::reverse(backwards);
  const Table table = rig.read(logits, num_rows).pick(backwards);
  rig.backend().sample(logits.floats(), std::vector<SampleRequest>(num_rows));
  static_cast<void>(rig.backend().collect());
  return table;
}

void check_adapted_product(Trial& trial, const AdaptedCase& tested) {
  const MatrixSpec& spec = tested.spec;
  const bool is_table = tested.kind == AdaptedKind::kEmbed;
  const bool has_logits = tested.kind == AdaptedKind::kProjectLogits;
  const int width = is_table ? spec.num_inputs : spec.num_outputs();
  const AdaptedWeights data(trial, spec, is_table);
  const Table inputs = trial.random().activations(kNumSamples, spec.num_inputs, {1, 0.02F, 5});
  const Table residuals = trial.random().activations(kNumSamples, padded_width(width), {1, 0.02F, 5});
  const std::vector<float> bias = trial.random().normals(spec.gated ? 0 : width, 0, 0.01F);
  const std::vector<float> norm_weight = trial.random().normals(padded_width(width), 1, 0.2F);
  StepLimits limits = adapted_limits(tested.schedule, std::max(width, spec.num_inputs), width * (spec.gated ? 2 : 1));
  limits.vocab_size = is_table || has_logits ? spec.num_outputs() : 0;
  limits.norm_branch_width = tested.has_branch_norm ? width : 0;

  check_adapted(trial, tested.schedule, product_tolerance(spec), [&](Rig& rig) -> SwitchedOp {
    rig.prepare(limits, tested.schedule.launch);
    const Matrix* matrix = &rig.load(data.weights());
    const MatrixAdapters adapters = data.load_adapters(rig);
    const float* device_bias = rig.constants(bias);
    const Buffer input = rig.activation_buffer(spec.num_inputs);
    const Buffer output = has_logits ? rig.logits_buffer() : rig.activation_buffer(padded_width(width));
    StreamBuffers buffers = rig.stream_buffers(norm_weight);
    if (tested.has_branch_norm) buffers.stream.branch_norm = buffers.stream.norm_weight;
    return
        [=, &rig, &tested, &inputs, &residuals](const std::vector<int>& picks, bool is_adapted) -> std::vector<Output> {
          const auto num_rows = static_cast<int>(picks.size());
          const AdaptedProductOp op{tested.kind,         matrix,        &adapters,      device_bias,
                                    input.activations(), {output.data}, buffers.stream, output.floats()};
          const auto ops = [&] { is_adapted ? rig.backend().project_adapted(op) : run_plain(rig.backend(), op); };
          rig.write(input, inputs.pick(picks));
          rig.write(buffers.residual, residuals.pick(picks));
          rig.poison(output, num_rows);
          if (has_logits) {
            rig.start_step(adapted_step(picks, true), ops, is_adapted ? 1 : 0);
            return {{"logits", finish_with_logits(rig, output, num_rows)}};
          }
          rig.run_step(adapted_step(picks, false), ops, is_adapted ? 1 : 0);
          if (tested.kind != AdaptedKind::kProject) return read_stream(rig, buffers, num_rows);
          return {{"output", rig.read(output, num_rows).columns(0, width)}};
        };
  });
}

MatrixSpec gated_spec(DType gate, DType up, int num_outputs, int num_inputs, int num_experts = 1) {
  return {{{gate, num_outputs}, {up, num_outputs}}, num_inputs, num_experts, true};
}

struct AdaptedExpertsCase {
  ExpertsShape shape;
  DType up_type;
  Schedule schedule;
  bool adapts_routed = true;
};

// The router is left to another case, where all experts are used and so a near tie changes nothing.
void check_adapted_experts(Trial& trial, const AdaptedExpertsCase& tested) {
  const ExpertsShape& shape = tested.shape;
  const bool adapts_router = shape.num_used == shape.num_experts;
  MatrixSpec router_spec{{{kF32, shape.num_experts}}, shape.width};
  if (shape.shared_width > 0) router_spec.parts.push_back({kF32, 1});
  std::deque<AdaptedWeights> data;  // in the order of ExpertAdapters
  data.emplace_back(trial, router_spec);
  for (const auto& [inner_width, count] : {std::pair{shape.expert_width, shape.num_experts}, {shape.shared_width, 1}}) {
    if (inner_width == 0) continue;
    data.emplace_back(trial, gated_spec(kQ8_0, tested.up_type, inner_width, shape.width, count));
    data.emplace_back(trial, MatrixSpec{{{kQ8_0, shape.width}}, inner_width, count});
  }
  const Table inputs = adapts_router
                           ? trial.random().activations(kNumSamples, shape.width)
                           : inputs_without_near_ties(trial.random(), data[0].weights(), {}, shape, kNumSamples);
  const Table residuals = trial.random().activations(kNumSamples, shape.width, {0.2F});
  const std::vector<float> norm_weight = trial.random().normals(shape.width, 1, 0.2F);
  StepLimits limits = adapted_limits(tested.schedule, std::max({shape.width, shape.expert_width, shape.shared_width}),
                                     std::max(shape.width, unmixed_width(shape)));
  limits.experts = shape;

  check_adapted(trial, tested.schedule, kProductTolerance.times(3), [&](Rig& rig) -> SwitchedOp {
    rig.prepare(limits, tested.schedule.launch);
    std::array<const Matrix*, 5> matrices{};
    std::array<std::optional<MatrixAdapters>, 5> loaded;
    for (size_t i = 0; i < data.size(); ++i) {
      matrices[i] = &rig.load(data[i].weights());
      if (i == 0 ? adapts_router : i > 2 || tested.adapts_routed) loaded[i] = data[i].load_adapters(rig);
    }
    const StreamBuffers buffers = rig.stream_buffers(norm_weight);
    return [=, &rig, &inputs, &residuals](const std::vector<int>& picks, bool is_adapted) {
      const auto of = [&](size_t i) { return loaded[i] ? &*loaded[i] : nullptr; };
      const ExpertAdapters adapters{of(0), of(1), of(2), of(3), of(4)};
      ExpertsOp op{shape, matrices[0], matrices[1], matrices[2], matrices[3], matrices[4], buffers.stream};
      op.adapters = is_adapted ? &adapters : nullptr;
      rig.write(buffers.normed, inputs.pick(picks));
      rig.write(buffers.residual, residuals.pick(picks));
      rig.run_step(
          adapted_step(picks, false), [&] { rig.backend().experts(op); }, is_adapted ? 1 : 0);
      return read_stream(rig, buffers, static_cast<int>(picks.size()));
    };
  });
}

}  // namespace

void add_adapter_cases(std::vector<Case>& cases) {
  using enum AdaptedProductOp::Kind;
  using enum Size;
  const auto add = [&](const std::string& name, Size size, const AdaptedCase& tested) {
    add_case(cases, "adapted/" + name, size, check_adapted_product, tested);
  };
  const MatrixSpec stacked{{{kQ8_0, 301}, {kF16, 130}, {kF16, 6}, {kF32, 7}}, 96};
  add("stacked", kSmall, {kProject, stacked, replayed_sizes()});
  add("gated", kSmall, {kProject, gated_spec(kF16, kF16, 264, 72), few_sizes()});
  add("gated-two-types", kSmall, {kProject, gated_spec(kQ4_K, kQ6_K, 72, 256), few_sizes()});
  add("into-stream", kSmall, {kProjectIntoStream, {{{kQ8_0, 200}}, 576}, few_sizes()});
  add("branch-norm", kSmall, {kProjectIntoStream, {{{kF16, 72}}, 96}, few_sizes(), true});
  add("embed", kSmall, {kEmbed, {{{kQ8_0, 203}}, 288}, replayed_sizes()});
  add("logits", kSmall, {kProjectLogits, {{{kQ8_0, 333}}, 96}, replayed_sizes()});
  constexpr int kDenseFfnWidth = 17'408;
  add("27b-gated", kLarge, {kProject, gated_spec(kQ4_K, kQ4_K, kDenseFfnWidth, kDenseModel.width), model_sizes()});
  add("27b-down", kLarge, {kProjectIntoStream, {{{kQ6_K, kDenseModel.width}}, kDenseFfnWidth}, model_sizes()});

  const auto add_experts = [&](const std::string& name, Size size, const AdaptedExpertsCase& tested) {
    add_case(cases, "adapted/experts-" + name, size, check_adapted_experts, tested);
  };
  add_experts("shared", kSmall, {{96, 5, 2, 64, 288}, kQ8_0, replayed_sizes()});
  add_experts("router", kSmall, {{96, 3, 3, 32, 64}, kF16, few_sizes()});
  add_experts("only-shared", kSmall, {{96, 5, 2, 64, 32}, kQ8_0, few_sizes(), false});
  add_experts("every-size", kLarge, {{512, 40, 4, 288, 0}, kQ8_0, every_size()});
}

}  // namespace outrider::kernels::selftest
