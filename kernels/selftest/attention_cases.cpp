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
};

SequenceOp attention_op(Random& random, const Layer& layer) {
  const AttentionShape shape = layer.shape;
  std::vector<float> frequencies(layer.num_pairs);
  for (int i = 0; i < layer.num_pairs; ++i) {
    frequencies[i] = std::pow(1e6F, -static_cast<float>(i) / static_cast<float>(layer.num_pairs));
  }
  const std::vector<float> query_norm = random.normals(layer.has_norms ? shape.head_size : 0, 1.1F, 0.2F);
  const std::vector<float> key_norm = random.normals(layer.has_norms ? shape.head_size : 0, 1.1F, 0.2F);
  const auto set_up = [=](Rig& rig, int /*num_slots*/, int num_pages) -> SequenceCall {
    // Scores have a spread of about 2, so a few tokens carry each row, and losing one of them shows.
    AttentionOp op{.shape = shape,
                   .query_norm = rig.constants(query_norm),
                   .key_norm = rig.constants(key_norm),
                   .epsilon = kEpsilon,
                   .rope = {layer.num_pairs, layer.adjacent_pairs, rig.constants(frequencies), layer.rope_magnitude},
                   .score_scale = 1.7F / std::sqrt(static_cast<float>(shape.head_size)),
                   .pages = rig.pool(num_pages, rig.backend().kv_page_bytes(shape))};
    return [op, &rig](Activations input, Activations output) mutable {
      op.input = input;
      op.output = output;
      rig.backend().attention(op);
    };
  };
  return {shape.input_width(), shape.output_width(), {.attention = shape}, kTolerance, set_up};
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
