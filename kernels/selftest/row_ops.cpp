#include "kernels/selftest/row_ops.h"

#include <algorithm>
#include <cmath>

namespace outrider::kernels::selftest {
namespace {

std::vector<int> draw_picks(Random& random, int num_samples, int num_rows) {
  std::vector<int> picks;
  while (std::ssize(picks) < num_rows) {
    const std::vector<int> round = random.permutation(num_samples);
    picks.insert(picks.end(), round.begin(), round.end());
  }
  picks.resize(num_rows);
  return picks;
}

void check_invariance(const RowOp& op, const std::vector<int>& picks, Verdict& verdict) {
  const std::vector<Output> together = op(picks);
  for (const auto& [first, count] : {std::pair{0, 1}, {15, 1}, {6, 4}, {3, 9}}) {
    const std::vector<Output> apart = op({picks.begin() + first, picks.begin() + first + count});
    for (size_t i = 0; i < apart.size(); ++i) {
      verdict.expect_same_bits(
          formatted("%s of %d rows alone and from row %d of 16", apart[i].name.c_str(), count, first), apart[i].table,
          together[i].table.slice(first, count));
    }
  }
}

}  // namespace

int Schedule::max_rows() const { return std::max(std::ranges::max(row_counts), kInvariantRows); }

Schedule few_sizes() { return {{1, 3, 9, 17, 33, 70}}; }
Schedule every_size() { return {{1, 3, 8, 9, 16, 17, 33, 70, 120, 129, 180, 250, 300, 600}}; }
Schedule model_sizes() { return {{1, 16, 32, 64, 96, 128, 160, 192, 256, 512}}; }
Schedule replayed_sizes() { return {{3, 1, 3, 4, 2, 16, 9, 12, 17, 30, 20, 70, 66, 3}, Launch::kReplayed}; }

void check_row_op(Trial& trial, int num_samples, const Schedule& schedule, const Tolerance& tolerance,
                  const std::function<RowOp(Rig&)>& set_up) {
  num_samples = std::min(num_samples, schedule.max_rows());
  const std::vector<Output> expected = [&] {
    Rig rig(trial.reference());
    return set_up(rig)(counting(0, num_samples));
  }();
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    const RowOp op = set_up(rig);
    for (const int num_rows : schedule.row_counts) {
      const std::vector<int> picks = draw_picks(trial.random(), num_samples, num_rows);
      const std::vector<Output> got = op(picks);
      for (size_t i = 0; i < got.size(); ++i) {
        verdict.expect_close(formatted("%s of %d rows", got[i].name.c_str(), num_rows), got[i].table,
                             expected[i].table.pick(picks), tolerance.limit(rig.backend()));
      }
    }
    check_invariance(op, draw_picks(trial.random(), num_samples, kInvariantRows), verdict);
  });
}

RandomBranch::RandomBranch(Random& random, Branch branch, int width)
    : gain_(branch.gain),
      norm_weight_(random.normals(branch.has_norm ? width : 0, 1, 0.2F)),
      scale_(random.normals(branch.has_scale ? 1 : 0, 0.5F, 0.05F)),
      width_(branch.gain != 1 || branch.has_norm || branch.has_scale ? width : 0) {}

void RandomBranch::set_up(Rig& rig, Stream& stream) const {
  stream.gain = gain_;
  stream.branch_norm = rig.constants(norm_weight_);
  stream.scale = rig.constants(scale_);
}

std::vector<Output> read_stream(Rig& rig, const StreamBuffers& buffers, int num_rows) {
  std::vector<Output> outputs{{"residual", rig.read(buffers.residual, num_rows)},
                              {"normed", rig.read(buffers.normed, num_rows)}};
  if (buffers.taps.data == nullptr) return outputs;
  const Table taps = rig.read(buffers.taps, num_rows);
  rig.poison(buffers.taps, num_rows);
  const int width = buffers.residual.width;
  for (const int first_column : {0, 2 * width}) {
    if (!std::ranges::all_of(taps.columns(first_column, width).values, [](float it) { return std::isnan(it); })) {
      throw BackendError("a tap wrote over its neighbour");
    }
  }
  outputs.push_back({"tap", taps.columns(width, width)});
  return outputs;
}

Tolerance product_tolerance(const MatrixSpec& spec) {
  const Tolerance tolerance = kProductTolerance.times(spec.gated ? 2 : 1);
  const auto is_quantized = [](const MatrixPart& part) { return dtype_info(part.type).block_values > 1; };
  return std::ranges::any_of(spec.parts, is_quantized) ? tolerance : tolerance.unquantized();
}

}  // namespace outrider::kernels::selftest
