// Cases for layer_norm.
#include <algorithm>
#include <cmath>

#include "kernels/encoder_ops.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/row_ops.h"

namespace outrider::kernels::selftest {
namespace {

struct LayerNormCase {
  int width = 0;
  int num_positions = 0;
  int num_types = 0;
  Schedule schedule;
};

struct LayerNormData {
  std::vector<float> weight_and_bias;
  Table positions;
  Table types;
};

// Runs of many lengths, in slots out of order. Two in three have a second segment.
StepLayout encoder_layout(Random& random, int num_rows) {
  std::vector<int> lengths;
  for (int left = num_rows; left > 0; left -= lengths.back()) lengths.push_back(1 + random.below(left));
  StepLayout layout = fresh_runs(lengths);
  const std::vector<int> slots = random.permutation(num_rows);
  for (size_t i = 0; i < layout.runs.size(); ++i) {
    Run& run = layout.runs[i];
    run.slot = slots[i];
    run.second_segment_position = random.below(3) == 0 ? 0 : 1 + random.below(run.num_rows);
  }
  return layout;
}

void add_embedding(std::span<float> values, const Table& table, int index) {
  if (table.num_rows == 0) return;
  const std::span<const float> row = table.row(std::min(index, table.num_rows - 1));
  for (size_t i = 0; i < values.size(); ++i) values[i] += row[i];
}

// The reference and the CPU share their code for this op, so its definition is written out here.
Table expected_layer_norm(Table rows, const StepLayout& layout, const LayerNormData& data) {
  int row = 0;
  for (const Run& run : layout.runs) {
    const int first_length = run.second_segment_position > 0 ? run.second_segment_position : run.num_rows;
    for (int position = 0; position < run.num_rows; ++position) {
      const std::span<float> values = rows.row(row++);
      add_embedding(values, data.positions, position);
      add_embedding(values, data.types, position < first_length ? 0 : 1);
      double mean = 0;
      double mean_square = 0;
      for (const double value : values) {
        mean += value / rows.width;
        mean_square += value * value / rows.width;
      }
      const double deviation = std::sqrt(mean_square - mean * mean + kEpsilon);
      for (int i = 0; i < rows.width; ++i) {
        values[i] = static_cast<float>((values[i] - mean) / deviation * data.weight_and_bias[i] +
                                       data.weight_and_bias[rows.width + i]);
      }
    }
  }
  return rows;
}

void check_layer_norm(Trial& trial, const LayerNormCase& tested) {
  Random& random = trial.random();
  const int width = tested.width;
  const LayerNormData data{random.normals(2 * width, 0.5F, 0.4F), random.activations(tested.num_positions, width),
                           random.activations(tested.num_types, width)};
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    const int max_rows = tested.schedule.max_rows();
    rig.prepare({.max_rows = max_rows, .max_runs = max_rows}, tested.schedule.launch);
    const StreamBuffers buffers = rig.stream_buffers(std::span(data.weight_and_bias).first(width));
    const LayerNormOp op{.residual = buffers.residual.floats(),
                         .normed = buffers.normed.activations(),
                         .width = width,
                         .weight_and_bias = rig.constants(data.weight_and_bias),
                         .epsilon = kEpsilon,
                         .positions = rig.constants(data.positions.values),
                         .num_positions = tested.num_positions,
                         .types = rig.constants(data.types.values),
                         .num_types = tested.num_types};
    for (const int num_rows : tested.schedule.row_counts) {
      const StepLayout layout = encoder_layout(random, num_rows);
      Table input = random.activations(num_rows, width, {1, 30, 0.25F});
      for (float& value : input.values) value += 2;  // a mean to take away
      rig.write(buffers.residual, input);
      rig.poison(buffers.normed, num_rows);
      rig.run_step(layout, [&] { rig.backend().layer_norm(op); });
      const Table expected = expected_layer_norm(input, layout, data);
      for (const Output& got : read_stream(rig, buffers, num_rows)) {
        verdict.expect_close(formatted("%s of %d rows", got.name.c_str(), num_rows), got.table, expected,
                             kProductTolerance.unquantized().limit(rig.backend()));
      }
    }
  });
}

}  // namespace

void add_encoder_cases(std::vector<Case>& cases) {
  add_case(cases, "layer-norm/plain", Size::kSmall, check_layer_norm, {200, 0, 0, few_sizes()});
  add_case(cases, "layer-norm/pairs", Size::kSmall, check_layer_norm, {384, 70, 2, few_sizes()});
  add_case(cases, "layer-norm/short-tables", Size::kSmall, check_layer_norm, {40, 5, 1, few_sizes()});
  add_case(cases, "layer-norm/replayed", Size::kSmall, check_layer_norm, {256, 70, 2, replayed_sizes()});
  add_case(cases, "layer-norm/bert-large", Size::kLarge, check_layer_norm, {1024, 512, 2, model_sizes()});
}

}  // namespace outrider::kernels::selftest
