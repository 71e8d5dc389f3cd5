#include <algorithm>

#include "kernels/selftest/attention_layers.h"

namespace outrider::kernels::selftest {
namespace {

struct DrafterCase {
  AttentionLayer target;
  AttentionLayer drafter;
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
                           kAttentionTolerance.limit(rig.backend()));
    }
  });
}

// The contexts put blocks across the edge of a page, at its start, and at its end.
void add_drafter_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const DrafterCase& tested) {
    add_case(cases, "attention/drafter-" + name, size, check_drafter, tested);
  };
  const auto drafter = [](AttentionShape shape, int window) {
    return AttentionLayer{.shape = shape, .num_pairs = shape.head_size / 2, .has_norms = true, .window = window};
  };
  const AttentionLayer small{.shape = {6, 1, 256, true}, .num_pairs = 32, .has_norms = true};
  const std::vector<int> contexts{60, 1, 128, 57};
  for (const int window : {0, 4, 61, 500}) {
    add("window-" + std::to_string(window), Size::kSmall, {small, drafter({8, 2, 128}, window), contexts});
  }
  add("causal-split", Size::kSmall, {small, drafter({4, 2, 64}, 20), contexts, 8, false, true});
  add("block-16-split", Size::kSmall, {small, drafter({4, 1, 64}, 0), {50, 120}, 16, true, true});
  add("mtp-gated-split", Size::kSmall, {small, small, {62, 1, 126}, 1, false, true});

  const AttentionLayer dense{.shape = kDenseModel.attention, .num_pairs = 32, .has_norms = true};
  constexpr AttentionShape kDSpark{32, 8, 128};
  add("27b-dspark", Size::kLarge, {dense, drafter(kDSpark, 0), {60, 1, 128, 57, 700}});
  add("27b-dspark-4093-cached", Size::kLarge, {dense, drafter(kDSpark, 0), {4093}});
  add("27b-dspark-window-2048", Size::kLarge, {dense, drafter(kDSpark, 2048), {3005, 2044, 100}, 7, true, true});
  add("27b-dspark-window-70", Size::kLarge, {dense, drafter(kDSpark, 70), {2045, 60}});
  add("27b-mtp", Size::kLarge, {dense, dense, {2046, 62}, 1, false});
}

}  // namespace

void add_attention_cases(std::vector<Case>& cases) {
  const AttentionCases attention(cases);
  const AttentionLayer group_of_8{.shape = {16, 2, 128}, .num_pairs = 64, .has_norms = true};
  const AttentionLayer group_of_3{.shape = {6, 2, 64}, .num_pairs = 32, .adjacent_pairs = true};
  const std::vector<std::pair<std::string, AttentionLayer>> layers{
      {"head64-group3-adjacent", group_of_3},
      {"head128-group8-norms", group_of_8},
      {"head256-group6-gated", {.shape = {6, 1, 256, true}, .num_pairs = 32, .has_norms = true}},
      {"head80-group1-partial", {.shape = {3, 3, 80}, .num_pairs = 10, .adjacent_pairs = true, .rope_magnitude = 1.1F}},
      {"head24-group2-gated", {.shape = {4, 2, 24, true}, .num_pairs = 12, .has_norms = true}},
  };
  for (const auto& [name, layer] : layers) {
    attention.add(name, Size::kSmall, layer, short_script());
    attention.add(name + "-long", Size::kLarge, layer, long_script());
  }
  const AttentionLayer wide{.shape = {2, 1, 512}, .num_pairs = 256, .has_norms = true, .norms_values = true};
  attention.add("head512-value-norm", Size::kSmall, wide, short_script());
  attention.add("head328-gated", Size::kLarge, {.shape = {6, 2, 328, true}, .num_pairs = 150}, long_script());
  attention.add_invariance("head512", Size::kLarge, wide, 570);
  attention.add("sinks", Size::kSmall, {.shape = {6, 2, 64}, .num_pairs = 32, .has_sinks = true}, short_script());
  const Script texts{{{{0, 5}}}, {{{0, 16, true}, {1, 1}, {2, 17}}}, {{{2, 70, true}, {0, 9, true}, {1, 64, true}}}};
  const AttentionLayer mini_lm{
      .shape = {.num_heads = 12, .num_kv_heads = 12, .head_size = 32, .is_bidirectional = true}};
  attention.add("minilm-bidirectional", Size::kSmall, mini_lm, texts, Launch::kReplayed);
  attention.add("minilm-bidirectional-long", Size::kLarge, mini_lm,
                {{{{0, 512}}}, {{{0, 129, true}, {1, 300}, {2, 3}}}});
  attention.add("head128-group16", Size::kLarge, {.shape = {16, 1, 128}, .num_pairs = 64}, long_script());
  attention.add("replayed", Size::kSmall, group_of_3, replay_script(), Launch::kReplayed);
  attention.add("32-sequences", Size::kLarge, group_of_3, crowd_script(32, 150));
  attention.add("head128-group8-5003-cached", Size::kLarge, group_of_8, after_context(5003, {4, 1, 40}));
  attention.add_invariance("head64", Size::kSmall, group_of_3, 58);
  attention.add_invariance("head64", Size::kLarge, group_of_3, 4090);
  attention.add_invariance("head128", Size::kLarge, group_of_8, 250);
  attention.add_invariance("head128", Size::kLarge, group_of_8, 1018);
  AttentionLayer windowed = group_of_3;
  windowed.window = 37;
  attention.add("window", Size::kSmall, windowed, short_script());
  attention.add("window-long", Size::kLarge, windowed, long_script());
  attention.add_invariance("window", Size::kSmall, windowed, 90);
  attention.add_rounds("rejected-drafts", group_of_3, rounds_script(1, kMaxDrafts, 50));
  add_ring_cases(cases);
  add_cache_type_cases(cases);
  add_drafter_cases(cases);
  for (const ModelShape& model : kModels) {
    const std::string name = model.name;
    const AttentionLayer layer{.shape = model.attention, .num_pairs = 32, .has_norms = true};
    attention.add(name + "-prefill", Size::kLarge, layer, after_context(0, {512, 1}));
    attention.add(name + "-2500-cached", Size::kLarge, layer, after_context(2500, {1, 16, 32}));
    attention.add(name + "-32-sequences", Size::kLarge, layer, crowd_script(32, 24));
    attention.add_invariance(name, Size::kLarge, layer, 506);
  }
}

}  // namespace outrider::kernels::selftest
