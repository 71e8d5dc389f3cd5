#include <algorithm>
#include <cmath>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/sequence_ops.h"

namespace outrider::kernels::selftest {
namespace {

// With FP16 operands, queries and softmax weights are rounded, and the exponential magnifies an error in a score.
constexpr Tolerance kTolerance = Tolerance{.fp32 = 1e-4, .fp16 = 6e-3}.unquantized();

struct Layer {
  AttentionShape shape;
  int num_pairs = 0;
  bool has_norms = false;
  bool adjacent_pairs = false;
  float rope_magnitude = 1;
  int window = 0;
};

// Gives a rig its op, complete but for the rows that it reads and writes.
std::function<AttentionOp(Rig&, int num_pages)> layer_maker(Random& random, const Layer& layer) {
  const AttentionShape shape = layer.shape;
  std::vector<float> frequencies(layer.num_pairs);
  for (int i = 0; i < layer.num_pairs; ++i) {
    frequencies[i] = std::pow(1e6F, -static_cast<float>(i) / static_cast<float>(layer.num_pairs));
  }
  const std::vector<float> query_norm = random.normals(layer.has_norms ? shape.head_size : 0, 1.1F, 0.2F);
  const std::vector<float> key_norm = random.normals(layer.has_norms ? shape.head_size : 0, 1.1F, 0.2F);
  return [=](Rig& rig, int num_pages) -> AttentionOp {
    // Scores have a spread of about 2, so a few tokens carry each row, and losing one of them shows.
    return {.shape = shape,
            .query_norm = rig.constants(query_norm),
            .key_norm = rig.constants(key_norm),
            .epsilon = kEpsilon,
            .rope = {layer.num_pairs, layer.adjacent_pairs, rig.constants(frequencies), layer.rope_magnitude},
            .score_scale = 1.7F / std::sqrt(static_cast<float>(shape.head_size)),
            .pages = rig.pool(num_pages, rig.backend().kv_page_bytes(shape)),
            .window = layer.window};
  };
}

SequenceOp attention_op(Random& random, const Layer& layer) {
  const auto set_up = [make = layer_maker(random, layer)](Rig& rig, int /*num_slots*/, int num_pages) -> SequenceCall {
    return [op = make(rig, num_pages), &rig](Activations input, Activations output) mutable {
      op.input = input;
      op.output = output;
      rig.backend().attention(op);
    };
  };
  return {layer.shape.input_width(), layer.shape.output_width(), {.attention = layer.shape}, kTolerance, set_up};
}

struct DrafterCase {
  Layer target;
  Layer drafter;
  std::vector<int> context_tokens;  // of each sequence
  int block_rows = 7;
  bool sees_whole_run = true;
  bool has_split_input = false;  // in the drafter's own passes
};

// Rounds of drafting and verification. A block of 1 row is drafted in three passes, each on top of the last.
Script drafter_script(const DrafterCase& tested) {
  const auto num_sequences = static_cast<int>(tested.context_tokens.size());
  const int num_passes = tested.block_rows == 1 ? 3 : 1;
  const int num_drafted = num_passes * tested.block_rows;
  Script script;
  for (int slot = 0; slot < num_sequences; ++slot) {
    std::ranges::copy(filling_script(slot, tested.context_tokens[slot]), std::back_inserter(script));
  }
  std::vector<int> num_rejected(num_sequences);
  for (int round = 0; round < 4; ++round) {
    ScriptStep first_pass{.is_drafting = true};
    ScriptStep later_pass{.is_drafting = true};
    ScriptStep verification;
    for (int i = 0; i < (round == 2 ? 1 : num_sequences); ++i) {
      const int slot = (i + round) % num_sequences;
      const int num_verified = std::min(num_drafted, 1 + (round + 3 * slot) % 7);
      first_pass.pieces.push_back({slot, tested.block_rows, false, num_rejected[slot]});
      later_pass.pieces.push_back({slot, tested.block_rows});
      verification.pieces.push_back({slot, 1 + num_verified, false, num_drafted});
      num_rejected[slot] = (round + slot) % (num_verified + 1);
    }
    script.push_back(first_pass);
    script.insert(script.end(), num_passes - 1, later_pass);
    script.push_back(verification);
  }
  return script;
}

// One layer's op with its buffers.
class LayerRig {
 public:
  LayerRig(Rig& rig, const AttentionOp& op)
      : rig_(rig),
        op_(op),
        input_(rig.activation_buffer(op.shape.input_width())),
        queries_(rig.activation_buffer(op.shape.query_width())),
        keys_values_(rig.activation_buffer(input_.width - queries_.width)),
        output_(rig.activation_buffer(op.shape.output_width())) {}

  AttentionOp cache_only(Random& random, int num_rows) {
    rig_.write(keys_values_, random.activations(num_rows, keys_values_.width));
    AttentionOp op = op_;
    op.keys_values = keys_values_.activations();
    return op;
  }

  AttentionOp attending(Random& random, int num_rows, bool is_split) {
    AttentionOp op = is_split ? cache_only(random, num_rows) : op_;
    const Buffer& input = is_split ? queries_ : input_;
    rig_.write(input, random.activations(num_rows, input.width));
    rig_.poison(output_, num_rows);
    op.input = input.activations();
    op.output = output_.activations();
    return op;
  }

  Table read(int num_rows) { return rig_.read(output_, num_rows); }

 private:
  Rig& rig_;
  AttentionOp op_;
  Buffer input_;
  Buffer queries_;
  Buffer keys_values_;
  Buffer output_;
};

// The target's steps write the drafter's cache, and the drafter's passes read it.
void check_drafter(Trial& trial, const DrafterCase& tested) {
  const Script script = drafter_script(tested);
  const Plan plan(script, {.attention = tested.target.shape, .draft_attention = tested.drafter.shape}, trial.random());
  const auto make_target = layer_maker(trial.random(), tested.target);
  const auto make_drafter = layer_maker(trial.random(), tested.drafter);
  const uint64_t seed = trial.random().bits();
  const auto play = [&](Rig& rig) {
    rig.prepare(plan.limits, Launch::kReplayed);
    LayerRig target(rig, make_target(rig, plan.num_pages));
    LayerRig drafter(rig, make_drafter(rig, plan.num_pages));
    Random random(seed);
    std::vector<Table> outputs;
    for (size_t i = 0; i < script.size(); ++i) {
      const StepLayout& layout = plan.layouts[i];
      const int num_rows = layout.num_rows();
      const bool checked = script[i].checked;
      std::vector<AttentionOp> ops;
      if (layout.is_drafting) {
        ops = {drafter.attending(random, num_rows, tested.has_split_input)};
        ops[0].sees_whole_run = tested.sees_whole_run;
      } else {
        ops = {checked ? target.attending(random, num_rows, false) : target.cache_only(random, num_rows),
               drafter.cache_only(random, num_rows)};
      }
      const auto queue = [&] {
        for (const AttentionOp& op : ops) rig.backend().attention(op);
      };
      rig.run_step(layout, queue, layout.is_drafting ? 2 : static_cast<int>(checked));
      outputs.push_back(checked ? (layout.is_drafting ? drafter : target).read(num_rows) : Table());
    }
    return outputs;
  };
  Rig reference(trial.reference());
  const std::vector<Table> expected = play(reference);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    const std::vector<Table> got = play(rig);
    for (size_t i = 0; i < script.size(); ++i) {
      if (!script[i].checked) continue;
      verdict.expect_close((script[i].is_drafting ? "drafter's " : "target's ") + plan.describe(i), got[i], expected[i],
                           kTolerance.limit(rig.backend()));
    }
  });
}

// The contexts put blocks across the edge of a page, at its start, and at its end.
void add_drafter_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const DrafterCase& tested) {
    add_case(cases, "attention/drafter-" + name, size, check_drafter, tested);
  };
  const auto drafter = [](AttentionShape shape, int window) {
    return Layer{.shape = shape, .num_pairs = shape.head_size / 2, .has_norms = true, .window = window};
  };
  const Layer small{.shape = {6, 1, 256, true}, .num_pairs = 32, .has_norms = true};
  const std::vector<int> contexts{60, 1, 128, 57};
  for (const int window : {0, 4, 61, 500}) {
    add("window-" + std::to_string(window), Size::kSmall, {small, drafter({8, 2, 128}, window), contexts});
  }
  add("causal-split", Size::kSmall, {small, drafter({4, 2, 64}, 20), contexts, 8, false, true});
  add("block-16-split", Size::kSmall, {small, drafter({4, 1, 64}, 0), {50, 120}, 16, true, true});
  add("mtp-gated-split", Size::kSmall, {small, small, {62, 1, 126}, 1, false, true});

  const Layer dense{.shape = kDenseModel.attention, .num_pairs = 32, .has_norms = true};
  constexpr AttentionShape kDSpark{32, 8, 128};
  add("27b-dspark", Size::kLarge, {dense, drafter(kDSpark, 0), {60, 1, 128, 57, 700}});
  add("27b-dspark-4093-cached", Size::kLarge, {dense, drafter(kDSpark, 0), {4093}});
  add("27b-dspark-window-2048", Size::kLarge, {dense, drafter(kDSpark, 2048), {3005, 2044, 100}, 7, true, true});
  add("27b-dspark-window-70", Size::kLarge, {dense, drafter(kDSpark, 70), {2045, 60}});
  add("27b-mtp", Size::kLarge, {dense, dense, {2046, 62}, 1, false});
}

// Fills the cache, and then runs steps of these sizes.
Script after_context(int num_cached, const std::vector<int>& row_counts) {
  Script script = filling_script(0, num_cached);
  for (const int num_rows : row_counts) script.push_back({{{0, num_rows}}});
  return script;
}

}  // namespace

void add_attention_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const Layer& layer, const Script& script,
                       Launch launch = Launch::kDirect) {
    cases.push_back({"attention/" + name, size,
                     [=](Trial& trial) { check_script(trial, attention_op(trial.random(), layer), script, launch); }});
  };
  const auto add_invariance = [&](const std::string& name, Size size, const Layer& layer, int num_cached) {
    cases.push_back({"attention/" + name + "-invariant-at-" + std::to_string(num_cached), size, [=](Trial& trial) {
                       check_sequence_invariance(trial, attention_op(trial.random(), layer), num_cached);
                     }});
  };
  const Layer group_of_8{.shape = {16, 2, 128}, .num_pairs = 64, .has_norms = true};
  const Layer group_of_3{.shape = {6, 2, 64}, .num_pairs = 32, .adjacent_pairs = true};
  const std::vector<std::pair<std::string, Layer>> layers{
      {"head64-group3-adjacent", group_of_3},
      {"head128-group8-norms", group_of_8},
      {"head256-group6-gated", {.shape = {6, 1, 256, true}, .num_pairs = 32, .has_norms = true}},
      {"head80-group1-partial", {.shape = {3, 3, 80}, .num_pairs = 10, .adjacent_pairs = true, .rope_magnitude = 1.1F}},
      {"head24-group2-gated", {.shape = {4, 2, 24, true}, .num_pairs = 12, .has_norms = true}},
  };
  for (const auto& [name, layer] : layers) {
    add(name, Size::kSmall, layer, short_script());
    add(name + "-long", Size::kLarge, layer, long_script());
  }
  add("head128-group16", Size::kLarge, {.shape = {16, 1, 128}, .num_pairs = 64}, long_script());
  add("replayed", Size::kSmall, group_of_3, replay_script(), Launch::kReplayed);
  add("32-sequences", Size::kLarge, group_of_3, crowd_script(32, 150));
  add("head128-group8-5003-cached", Size::kLarge, group_of_8, after_context(5003, {4, 1, 40}));
  add_invariance("head64", Size::kSmall, group_of_3, 58);
  add_invariance("head64", Size::kLarge, group_of_3, 4090);
  add_invariance("head128", Size::kLarge, group_of_8, 250);
  add_invariance("head128", Size::kLarge, group_of_8, 1018);
  Layer windowed = group_of_3;
  windowed.window = 37;
  add("window", Size::kSmall, windowed, short_script());
  add("window-long", Size::kLarge, windowed, long_script());
  add_invariance("window", Size::kSmall, windowed, 90);
  cases.push_back({"attention/rejected-drafts", Size::kSmall, [=](Trial& trial) {
                     check_rounds(trial, attention_op(trial.random(), group_of_3), rounds_script(1, kMaxDrafts, 50),
                                  Launch::kReplayed);
                   }});
  add_drafter_cases(cases);
  for (const ModelShape& model : kModels) {
    const std::string name = model.name;
    const Layer layer{.shape = model.attention, .num_pairs = 32, .has_norms = true};
    add(name + "-prefill", Size::kLarge, layer, after_context(0, {512, 1}));
    add(name + "-2500-cached", Size::kLarge, layer, after_context(2500, {1, 16, 32}));
    add(name + "-32-sequences", Size::kLarge, layer, crowd_script(32, 24));
    add_invariance(name, Size::kLarge, layer, 506);
  }
}

}  // namespace outrider::kernels::selftest
