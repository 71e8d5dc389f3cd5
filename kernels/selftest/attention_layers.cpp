#include "kernels/selftest/attention_layers.h"

#include <cmath>

namespace outrider::kernels::selftest {
namespace {

SequenceOp attention_op(Random& random, const AttentionLayer& layer) {
  const auto set_up = [make = layer_maker(random, layer)](Rig& rig, int /*num_slots*/, int num_pages) -> SequenceCall {
    return [op = make(rig, num_pages), &rig](Activations input, Activations output) mutable {
      op.input = input;
      op.output = output;
      rig.backend().attention(op);
    };
  };
  StepLimits shapes;
  (layer.shape.ring_window > 0 ? shapes.ring_attention : shapes.attention) = layer.shape;
  return {layer.shape.input_width(), layer.shape.output_width(), shapes, kAttentionTolerance, set_up};
}

}  // namespace

std::function<AttentionOp(Rig&, int num_pages)> layer_maker(Random& random, const AttentionLayer& layer) {
  const AttentionShape shape = layer.shape;
  std::vector<float> frequencies(layer.num_pairs);
  for (int i = 0; i < layer.num_pairs; ++i) {
    frequencies[i] = std::pow(1e6F, -static_cast<float>(i) / static_cast<float>(layer.num_pairs));
  }
  // Scores have a spread of about 2, so a few tokens carry each row, and losing one of them shows.
  const float scale = 1.7F / std::sqrt(static_cast<float>(shape.head_size));
  const float gain = layer.scales_by_norm ? scale : 1;
  const std::vector<float> query_norm = random.normals(layer.has_norms ? shape.head_size : 0, 1.1F * gain, 0.2F * gain);
  const std::vector<float> key_norm = random.normals(layer.has_norms ? shape.head_size : 0, 1.1F, 0.2F);
  const std::vector<float> sinks = random.normals(layer.has_sinks ? shape.num_heads : 0, 4, 3);
  return [=](Rig& rig, int num_pages) -> AttentionOp {
    const size_t page_bytes = rig.backend().kv_page_bytes(shape);
    return {.shape = shape,
            .query_norm = rig.constants(query_norm),
            .key_norm = rig.constants(key_norm),
            .epsilon = kEpsilon,
            .rope = {layer.num_pairs, layer.adjacent_pairs, rig.constants(frequencies), layer.rope_magnitude},
            .score_scale = scale / gain,
            .pages = shape.ring_window > 0 ? rig.pool(rig.limits().max_runs, ring_pages(shape) * page_bytes)
                                           : rig.pool(num_pages, page_bytes),
            .window = layer.window,
            .sinks = rig.constants(sinks),
            .norms_values = layer.norms_values};
  };
}

Script after_context(int num_cached, const std::vector<int>& row_counts) {
  Script script = filling_script(0, num_cached);
  for (const int num_rows : row_counts) script.push_back({{{0, num_rows}}});
  return script;
}

void AttentionCases::add(const std::string& name, Size size, const AttentionLayer& layer, const Script& script,
                         Launch launch) const {
  cases_.push_back({"attention/" + name, size,
                    [=](Trial& trial) { check_script(trial, attention_op(trial.random(), layer), script, launch); }});
}

void AttentionCases::add_invariance(const std::string& name, Size size, const AttentionLayer& layer,
                                    int num_cached) const {
  cases_.push_back({"attention/" + name + "-invariant-at-" + std::to_string(num_cached), size, [=](Trial& trial) {
                      check_sequence_invariance(trial, attention_op(trial.random(), layer), num_cached);
                    }});
}

void AttentionCases::add_rounds(const std::string& name, const AttentionLayer& layer, const Script& script) const {
  cases_.push_back({"attention/" + name, Size::kSmall, [=](Trial& trial) {
                      check_rounds(trial, attention_op(trial.random(), layer), script, Launch::kReplayed);
                    }});
}

}  // namespace outrider::kernels::selftest
