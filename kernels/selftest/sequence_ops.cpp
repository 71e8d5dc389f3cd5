#include "kernels/selftest/sequence_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace outrider::kernels::selftest {
namespace {

// A script turned into layouts, with shuffled pages.
struct Plan {
  Plan(const Script& script, const SequenceOp& op, Random& random) : limits(op.shapes) {
    for (const ScriptStep& step : script) add_step(step);
    const std::vector<int> order = random.permutation(num_pages);
    for (StepLayout& layout : layouts) {
      for (int32_t& page : layout.pages) page = order[page];
    }
  }

  std::vector<StepLayout> layouts;
  StepLimits limits;
  int num_pages = 0;

 private:
  struct Sequence {
    int num_tokens = 0;
    std::vector<int> pages;
  };

  void add_step(const ScriptStep& step) {
    StepLayout& layout = layouts.emplace_back();
    for (const Piece& piece : step.pieces) {
      Sequence& sequence = sequences_[piece.slot];
      if (piece.restarts) sequence.num_tokens = 0;
      layout.runs.push_back({piece.num_rows, sequence.num_tokens, piece.slot, static_cast<int>(layout.pages.size())});
      sequence.num_tokens += piece.num_rows;
      const int pages_needed = (sequence.num_tokens + kPageTokens - 1) / kPageTokens;
      while (std::ssize(sequence.pages) < pages_needed) sequence.pages.push_back(num_pages++);
      layout.pages.insert(layout.pages.end(), sequence.pages.begin(), sequence.pages.begin() + pages_needed);
      layout.tokens.resize(layout.tokens.size() + piece.num_rows);
      limits.max_runs = std::max(limits.max_runs, piece.slot + 1);
      limits.max_context_tokens = std::max(limits.max_context_tokens, sequence.num_tokens);
    }
    limits.max_rows = std::max(limits.max_rows, layout.num_rows());
  }

  std::map<int, Sequence> sequences_;
};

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

// Such as "step 2 (1@63 17@0)", for runs of 1 row at position 63 and 17 at position 0.
std::string describe(size_t index, const StepLayout& layout) {
  std::string runs;
  for (const Run& run : layout.runs) {
    if (runs.size() > 40) return formatted("step %zu (%s and more)", index, runs.c_str());
    runs += formatted("%s%d@%d", runs.empty() ? "" : " ", run.num_rows, run.first_position);
  }
  return formatted("step %zu (%s)", index, runs.c_str());
}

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

}  // namespace

Script short_script() {
  return {{{{0, 1}}},
          {{{0, 3}, {2, 16}}},
          {{{1, 17}}},
          {{{2, 1}, {0, 65}, {1, 4}}},
          {{{0, 1}, {1, 1}, {2, 1}}},
          {{{0, 2, true}, {2, 20, true}, {1, 43}}},
          {{{1, 2}, {2, 1}, {0, 1}}}};
}

Script long_script() {
  return {{{{0, 64}}},
          {{{3, 200}, {0, 1}, {1, 5}}},
          {{{1, 65}, {3, 16}, {2, 17}, {0, 2}}},
          {{{0, 1}, {1, 1}, {2, 1}, {3, 1}}},
          {{{3, 300}, {1, 130, true}}},
          {{{3, 4}, {0, 1, true}, {1, 9}}},
          {{{3, 33}, {0, 128}}},
          {{{3, 1}, {0, 1}}}};
}

Script crowd_script(int num_sequences, int max_prompt_tokens) {
  ScriptStep prompts;
  ScriptStep decode;
  for (int slot = 0; slot < num_sequences; ++slot) {
    prompts.pieces.push_back({slot, 1 + slot * 37 % max_prompt_tokens});
    decode.pieces.push_back({num_sequences - 1 - slot, 1});
  }
  return {prompts, decode, decode};
}

Script replay_script() {
  return {{{{0, 3}}},
          {{{1, 1}, {0, 2}}},
          {{{2, 1}, {0, 1}, {1, 1}}},
          {{{0, 1}}},
          {{{1, 30}}},
          {{{0, 14}, {2, 16}}},
          {{{2, 20}, {1, 9}, {0, 1}}},
          {{{1, 70}}},
          {{{0, 66}, {1, 1}}},
          {{{1, 200}}},
          {{{1, 1}}},
          {{{1, 1}, {2, 1}, {0, 1, true}}}};
}

Script filling_script(int slot, int num_tokens) {
  constexpr int kChunkTokens = 512;
  Script script;
  for (; num_tokens > 0; num_tokens -= kChunkTokens)
    script.push_back({{{slot, std::min(num_tokens, kChunkTokens)}}, false});
  return script;
}

void check_script(Trial& trial, const SequenceOp& op, const Script& script, Launch launch) {
  const Plan plan(script, op, trial.random());
  std::vector<Table> inputs;
  std::vector<Table> expected;
  Rig reference_rig(trial.reference());
  Player reference(reference_rig, op, plan, launch);
  for (size_t i = 0; i < script.size(); ++i) {
    inputs.push_back(trial.random().activations(plan.layouts[i].num_rows(), op.input_width));
    expected.push_back(reference.play(plan.layouts[i], inputs[i], script[i].checked));
  }
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    Player player(rig, op, plan, launch);
    for (size_t i = 0; i < script.size(); ++i) {
      const Table got = player.play(plan.layouts[i], inputs[i], script[i].checked);
      if (!script[i].checked) continue;
      verdict.expect_close(describe(i, plan.layouts[i]), got, expected[i], op.tolerance.limit(rig.backend()));
    }
  });
}

void check_sequence_invariance(Trial& trial, const SequenceOp& op, int num_cached) {
  const Script script = invariance_script(num_cached);
  const Plan plan(script, op, trial.random());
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
