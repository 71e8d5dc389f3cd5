// Attention over rings, over caches that layers share, and over each type of cache.
#include <utility>

#include "kernels/selftest/attention_layers.h"

namespace outrider::kernels::selftest {
namespace {

AttentionLayer in_ring(AttentionLayer layer, int window) {
  layer.shape.ring_window = window;
  return layer;
}

AttentionLayer with_types(AttentionLayer layer, DType key_type, DType value_type) {
  layer.shape.key_type = key_type;
  layer.shape.value_type = value_type;
  return layer;
}

AttentionLayer gemma_layer(const AttentionShape& shape) {
  return {.shape = shape,
          .num_pairs = shape.head_size / 2,
          .has_norms = true,
          .norms_values = true,
          .scales_by_norm = true};
}

// Runs that are longer than a small ring, that just overwrite their own window, and that leave it whole.
Script wrapping_script() {
  return {{{{0, 150}, {1, 3}}},          {{{1, 60}, {0, 17}, {2, 1}}},      {{{0, 16}, {1, 2}}},
          {{{2, 64}, {1, 135}, {0, 1}}}, {{{0, 20, true}, {1, 1}, {2, 1}}}, {{{1, 1}, {0, 1}}}};
}

struct SharingCase {
  AttentionLayer ring;
  AttentionLayer paged;
  int num_draft_heads = 0;
  Script script;
};

// After each step, a drafter's pass over the same sequences.
Script with_draft_passes(const Script& steps) {
  Script script;
  std::map<int, int> num_drafted;  // by slot
  for (ScriptStep step : steps) {
    ScriptStep pass{.is_drafting = true};
    for (Piece& piece : step.pieces) {
      piece.num_dropped = std::exchange(num_drafted[piece.slot], 1);
      pass.pieces.push_back({piece.slot, 1});
    }
    script.push_back(step);
    script.push_back(pass);
  }
  return script;
}

// A layer that writes a cache, a later one that reads it, and a drafter's that reads it too.
class SharedCache {
 public:
  SharedCache(Rig& rig, const AttentionOp& op, int num_draft_heads)
      : writer_(rig, op), reader_(rig, reading(op)), drafter_(rig, drafting(op, num_draft_heads)) {}

  LayerRig& writer() { return writer_; }
  LayerRig& reader(bool is_drafting) { return is_drafting ? drafter_ : reader_; }

 private:
  static AttentionOp reading(AttentionOp op) {
    op.reads_only = true;
    return op;
  }
  static AttentionOp drafting(AttentionOp op, int num_heads) {
    op.shape.num_heads = num_heads;
    op.sees_only_earlier = true;
    return reading(op);
  }

  LayerRig writer_;
  LayerRig reader_;
  LayerRig drafter_;
};

void check_sharing(Trial& trial, const SharingCase& tested) {
  StepLimits shapes{.attention = tested.paged.shape,
                    .draft_attention = tested.paged.shape,
                    .ring_attention = tested.ring.shape,
                    .draft_ring_attention = tested.ring.shape};
  shapes.draft_attention->num_heads = tested.num_draft_heads;
  shapes.draft_ring_attention->num_heads = tested.num_draft_heads;
  const Plan plan(with_draft_passes(tested.script), shapes, trial.random());
  const auto make_ring = layer_maker(trial.random(), tested.ring);
  const auto make_paged = layer_maker(trial.random(), tested.paged);
  const uint64_t seed = trial.random().bits();
  const auto play = [&](Rig& rig) {
    rig.prepare(plan.limits, Launch::kReplayed);
    SharedCache ring(rig, make_ring(rig, plan.num_pages), tested.num_draft_heads);
    SharedCache paged(rig, make_paged(rig, plan.num_pages), tested.num_draft_heads);
    Random random(seed);
    std::vector<std::pair<std::string, Table>> outputs;
    for (size_t i = 0; i < plan.layouts.size(); ++i) {
      const StepLayout& layout = plan.layouts[i];
      std::vector layers{&ring.reader(layout.is_drafting), &paged.reader(layout.is_drafting)};
      if (!layout.is_drafting) layers.insert(layers.begin(), {&ring.writer(), &paged.writer()});
      std::vector<AttentionOp> ops;
      ops.reserve(layers.size());
      for (LayerRig* layer : layers) ops.push_back(layer->attending(random, layout.num_rows(), false));
      const auto queue = [&] {
        for (const AttentionOp& op : ops) rig.backend().attention(op);
      };
      rig.run_step(layout, queue, static_cast<int>(layout.is_drafting));
      for (size_t j = 0; j < layers.size(); ++j) {
        outputs.emplace_back(plan.describe(i) + formatted(" op %zu", j), layers[j]->read(layout.num_rows()));
      }
    }
    return outputs;
  };
  Rig reference(trial.reference());
  const auto expected = play(reference);
  trial.for_each_subject([&](Rig& rig, Verdict& verdict) {
    const auto got = play(rig);
    for (size_t i = 0; i < got.size(); ++i) {
      verdict.expect_close(got[i].first, got[i].second, expected[i].second, kAttentionTolerance.limit(rig.backend()));
    }
  });
}

}  // namespace

void add_ring_cases(std::vector<Case>& cases) {
  const AttentionCases attention(cases);
  // Windows of 49 and 113 leave a ring just the room that drafts need.
  const AttentionLayer small{.shape = {4, 2, 32}, .num_pairs = 16, .has_sinks = true};
  for (const int window : {1, 49, 100}) {
    attention.add("ring-" + std::to_string(window), Size::kSmall, in_ring(small, window), wrapping_script(),
                  Launch::kReplayed);
  }
  attention.add("ring-113-long", Size::kLarge, in_ring({.shape = {18, 1, 128}, .num_pairs = 64}, 113), long_script());
  attention.add("ring-32-sequences", Size::kLarge, in_ring(small, 70), crowd_script(32, 150));
  attention.add_invariance("ring-49", Size::kSmall, in_ring(small, 49), 104);
  attention.add_invariance("ring-1500", Size::kLarge, in_ring(small, 1500), 1554);
  attention.add_rounds("ring-rejected-drafts", in_ring(small, 49), rounds_script(1, kMaxDrafts, 50));
  add_case(cases, "attention/shared-caches", Size::kSmall, check_sharing,
           {in_ring(gemma_layer({2, 1, 32}), 40), gemma_layer({2, 2, 64}), 4, wrapping_script()});
  add_case(cases, "attention/gemma-e4b-shared-caches", Size::kLarge, check_sharing,
           {in_ring(gemma_layer({8, 2, 256}), 512), gemma_layer({8, 2, 512}), 4, long_script()});

  const AttentionLayer gpt_oss{.shape = {64, 8, 64}, .num_pairs = 32, .rope_magnitude = 1.35F, .has_sinks = true};
  const std::vector<std::pair<std::string, AttentionLayer>> layers{
      {"gemma-31b-ring", in_ring(gemma_layer({32, 16, 256}), 1024)},
      {"gemma-31b-full", gemma_layer({32, 4, 512})},
      {"gpt-oss-ring", in_ring(gpt_oss, 128)},
      {"gpt-oss-full", gpt_oss}};
  for (const auto& [name, layer] : layers) {
    attention.add(name + "-1300-cached", Size::kLarge, layer, after_context(1300, {1, 16, 100, 1}));
    attention.add(name + "-32-sequences", Size::kLarge, layer, crowd_script(32, 24));
    // The 16 rows cross a page's edge, and so does the start of their window.
    attention.add_invariance(name, Size::kLarge, layer, layer.shape.ring_window + 120);
  }
}

void add_cache_type_cases(std::vector<Case>& cases) {
  using enum DType;
  const AttentionCases attention(cases);
  // Without norms and RoPE every backend rounds the same bits. With them, one Q4_0 code in a million would differ.
  const auto add = [&](Size size, const AttentionShape& shape, DType key_type, DType value_type, const Script& script) {
    const std::string name = formatted("-head%d%s", shape.head_size, shape.ring_window > 0 ? "-ring" : "");
    attention.add("cache-" + type_name(key_type) + "-" + type_name(value_type) + name, size,
                  with_types({.shape = shape}, key_type, value_type), script);
  };
  add(Size::kSmall, {4, 2, 40}, kBF16, kBF16, short_script());
  add(Size::kSmall, {4, 2, 96}, kQ8_0, kQ4_0, short_script());
  add(Size::kSmall, {2, 1, 64, false, 49}, kQ4_0, kQ8_0, wrapping_script());
  for (const int head_size : {32, 128, 256, 512}) {
    for (const auto& [key_type, value_type] :
         {std::pair{kQ8_0, kQ8_0}, {kQ4_0, kQ4_0}, {kQ8_0, kF16}, {kBF16, kQ4_0}}) {
      add(Size::kLarge, {4, 2, head_size}, key_type, value_type, after_context(700, {1, 16, 70, 2}));
    }
  }
  const AttentionLayer normed = with_types({.shape = {16, 2, 128}, .num_pairs = 64, .has_norms = true}, kQ8_0, kQ8_0);
  attention.add("cache-Q8_0-norms", Size::kLarge, normed, long_script());
  attention.add("cache-Q8_0-32-sequences", Size::kLarge, with_types({.shape = {32, 16, 64}}, kQ8_0, kQ8_0),
                crowd_script(32, 24));
  attention.add_invariance("cache-Q4_0", Size::kLarge, with_types(normed, kQ4_0, kQ4_0), 570);
}

}  // namespace outrider::kernels::selftest
