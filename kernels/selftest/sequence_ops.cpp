#include "kernels/selftest/sequence_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

namespace outrider::kernels::selftest {
namespace {

class Player {
 public:
  Player(Rig& rig, const SequenceOp& op, const Plan& plan, Launch launch) : rig_(rig) {
    rig.prepare(plan.limits, launch);
    call_ = op.set_up(rig, plan.limits.max_runs, plan.num_pages);
    input_ = rig.activation_buffer(op.input_width);
    output_ = rig.activation_buffer(op.output_width);
  }

  Table play(const StepLayout& layout, const Table& input, bool wants_output) {
    const bool skips_output = !wants_output && rig_.backend().info().backend == "reference";
    rig_.write(input_, input);
    if (wants_output) rig_.poison(output_, layout.num_rows());
    rig_.run_step(layout, [&] { call_(input_.activations(), skips_output ? Activations{} : output_.activations()); });
    return wants_output ? rig_.read(output_, layout.num_rows()) : Table();
  }

 private:
  Rig& rig_;
  SequenceCall call_;
  Buffer input_;
  Buffer output_;
};

// Slots 0 to 3 hold one sequence four times over, and these others keep the last of them company.
constexpr int kNumCopies = 4;
constexpr int kLongCompanion = 4;
constexpr int kShortCompanion = 5;

Script invariance_script(int num_cached) {
  Script script;
  for (int slot = 0; slot <= kLongCompanion; ++slot) {
    const Script filling = filling_script(slot, slot == kLongCompanion ? 2 * num_cached + 100 : num_cached);
    script.insert(script.end(), filling.begin(), filling.end());
  }
  script.insert(script.end(), 16, {{{0, 1}}});
  script.push_back({{{1, 16}}});
  script.insert(script.end(), 4, {{{2, 4}}});
  script.insert(script.end(), 4, {{{kLongCompanion, 1}, {3, 4}, {kShortCompanion, 11}}});
  return script;
}

// The same sequences without drafts: each row that was kept has a step of its own, but prefill runs stay whole.
struct PlainScript {
  explicit PlainScript(const Script& drafted) {
    for (size_t step = 0; step < drafted.size(); ++step) {
      int first_row = 0;
      for (const Piece& piece : drafted[step].pieces) {
        // Prefill need not give the same bits in other company.
        if (piece.num_rows > kInvariantRows && drafted[step].pieces.size() > 1) left_out_.insert(piece.slot);
        if (!left_out_.contains(piece.slot)) add(piece, step, first_row);
        first_row += piece.num_rows;
      }
    }
  }

  struct Source {
    size_t step;
    int first_row;
  };

  Script script;
  std::vector<Source> sources;  // for each step, where its rows are in the drafted script

 private:
  void add(const Piece& piece, size_t step, int first_row) {
    for (int i = static_cast<int>(script.size()) - 1, left = piece.num_dropped; left > 0; --i) {
      if (script[i].pieces[0].slot != piece.slot) continue;
      script.erase(script.begin() + i);
      sources.erase(sources.begin() + i);
      --left;
    }
    const int step_rows = piece.num_rows > kInvariantRows ? piece.num_rows : 1;
    for (int row = 0; row < piece.num_rows; row += step_rows) {
      script.push_back({{{piece.slot, step_rows, piece.restarts && row == 0}}});
      sources.push_back({step, first_row + row});
    }
  }

  std::set<int> left_out_;
};

void check_steps(Trial& trial, const SequenceOp& op, const Script& script, Launch launch, const PlainScript* plain) {
  const Plan plan(script, op.shapes, trial.random());
  std::vector<Table> inputs;
  std::vector<Table> expected;
  Rig reference_rig(trial.reference());
  Player reference(reference_rig, op, plan, launch);
  for (size_t i = 0; i < script.size(); ++i) {
    inputs.push_back(trial.random().activations(plan.layouts[i].num_rows(), op.input_width));
    if (op.edit_step_inputs) op.edit_step_inputs(trial.random(), inputs[i]);
    expected.push_back(reference.play(plan.layouts[i], inputs[i], script[i].checked));
  }
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    Player player(rig, op, plan, launch);
    std::vector<Table> got;
    for (size_t i = 0; i < script.size(); ++i) {
      got.push_back(player.play(plan.layouts[i], inputs[i], script[i].checked));
      if (script[i].checked)
        verdict.expect_close(plan.describe(i), got[i], expected[i], op.tolerance.limit(rig.backend()));
    }
    if (plain == nullptr) return;
    const Plan plain_plan(plain->script, plan.limits, trial.random());
    Rig plain_rig(rig.backend());
    Player plain_player(plain_rig, op, plain_plan, launch);
    for (size_t i = 0; i < plain->script.size(); ++i) {
      const auto [step, first_row] = plain->sources[i];
      const StepLayout& layout = plain_plan.layouts[i];
      verdict.expect_same_bits(plan.describe(step) + formatted(" row %d and plain decoding", first_row),
                               got[step].slice(first_row, layout.num_rows()),
                               plain_player.play(layout, inputs[step].slice(first_row, layout.num_rows()), true));
    }
  });
}

}  // namespace

void check_script(Trial& trial, const SequenceOp& op, const Script& script, Launch launch) {
  check_steps(trial, op, script, launch, nullptr);
}

void check_rounds(Trial& trial, const SequenceOp& op, const Script& script, Launch launch) {
  const PlainScript plain(script);
  check_steps(trial, op, script, launch, &plain);
}

void check_sequence_invariance(Trial& trial, const SequenceOp& op, int num_cached) {
  const Script script = invariance_script(num_cached);
  const Plan plan(script, op.shapes, trial.random());
  const Table by_position = trial.random().activations(plan.limits.max_context_tokens, op.input_width);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    Player player(rig, op, plan, Launch::kDirect);
    std::map<int, Table> outputs;  // by slot
    for (size_t i = 0; i < script.size(); ++i) {
      Table input;
      for (const Run& run : plan.layouts[i].runs) input.append(by_position.slice(run.first_position, run.num_rows));
      const Table got = player.play(plan.layouts[i], input, script[i].checked);
      if (!script[i].checked) continue;
      int first_row = 0;
      for (const Run& run : plan.layouts[i].runs) {
        outputs[run.slot].append(got.slice(first_row, run.num_rows));
        first_row += run.num_rows;
      }
    }
    const std::array<std::string, kNumCopies> ways{"", "in one step", "in steps of 4", "in steps of 4 among 16"};
    for (int slot = 1; slot < kNumCopies; ++slot) {
      verdict.expect_same_bits("16 rows " + ways[slot] + " and one by one", outputs[slot], outputs[0]);
    }
    // Rows that were never written would also be the same.
    if (std::ranges::any_of(outputs[0].values, [](float value) { return std::isnan(value); })) {
      verdict.failures.emplace_back("the output has NaNs");
    }
  });
}

}  // namespace outrider::kernels::selftest
