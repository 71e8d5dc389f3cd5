#include <algorithm>
#include <cmath>

#include "kernels/reference/math.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/sequence_ops.h"

namespace outrider::kernels::selftest {
namespace {

// The chunked form passes rounded values through several products in a row.
constexpr Tolerance kDeltaNetTolerance = Tolerance{.fp32 = 1e-4, .fp16 = 8e-3}.unquantized();

// Redraws a sequence's first row until each head's query and key are nearly orthogonal. The output is then small, and
// rounding them to FP16 before their product would change it by a percent or more.
void make_nearly_orthogonal(Random& random, const DeltaNetShape& shape, std::span<const float> conv_weight,
                            std::span<float> row) {
  const int size = shape.head_size;
  const auto redraw = [&](int head) {
    std::vector<float> values = random.activations(1, size).values;
    const int first = head * size;
    std::ranges::copy(values, row.begin() + first);
    for (int i = 0; i < size; ++i) {
      values[i] = reference::silu(values[i] * conv_weight[(first + i + 1) * shape.conv_taps - 1]);
    }
    return values;
  };
  const auto dot = [&](const auto& a, const auto& b) { return reference::dot(a.data(), b.data(), size); };
  for (int head = 0; head < shape.num_key_heads; ++head) {
    for (float cosine = 0; cosine < 0.001F || cosine > 0.002F;) {
      const std::vector<float> query = redraw(head);
      const std::vector<float> key = redraw(shape.num_key_heads + head);
      cosine = std::abs(dot(query, key)) / std::sqrt(dot(query, query) * dot(key, key));
    }
  }
}

enum class FirstRow : uint8_t { kRandom, kNearlyOrthogonal };

SequenceOp delta_net_op(Random& random, const DeltaNetShape& shape, FirstRow first_row = FirstRow::kRandom) {
  const std::vector<float> conv_weight = random.normals(shape.conv_channels() * shape.conv_taps, 0, 0.5F);
  const std::vector<float> decay_bias = random.normals(shape.num_value_heads, -1, 0.5F);
  const std::vector<float> norm_weight = random.normals(shape.head_size, 1, 0.2F);
  // From heads that remember for hundreds of tokens to ones whose decay over a chunk underflows FP32.
  std::vector<float> decay_rate(shape.num_value_heads);
  for (int head = 0; head < shape.num_value_heads; ++head) {
    decay_rate[head] = -0.005F * std::pow(4.0F, static_cast<float>(head % 6));
  }
  const auto set_up = [=](Rig& rig, int num_slots, int /*num_pages*/) -> SequenceCall {
    DeltaNetOp op{.shape = shape,
                  .conv_weight = rig.constants(conv_weight),
                  .decay_rate = rig.constants(decay_rate),
                  .decay_bias = rig.constants(decay_bias),
                  .norm_weight = rig.constants(norm_weight),
                  .epsilon = kEpsilon,
                  .states = rig.pool(num_slots, rig.backend().delta_state_bytes(shape))};
    return [op, &rig](Activations input, Activations output) mutable {
      op.input = input;
      op.output = output;
      rig.backend().delta_net(op);
    };
  };
  SequenceOp result{shape.input_width(), shape.output_width(), {.delta_net = shape}, kDeltaNetTolerance, set_up};
  if (first_row == FirstRow::kNearlyOrthogonal) {
    result.edit_step_inputs = [=](Random& numbers, Table& inputs) {
      make_nearly_orthogonal(numbers, shape, conv_weight, inputs.row(0));
    };
  }
  return result;
}

}  // namespace

void add_delta_net_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, const DeltaNetShape& shape, const Script& script,
                       Launch launch = Launch::kDirect) {
    cases.push_back({"delta-net/" + name, size,
                     [=](Trial& trial) { check_script(trial, delta_net_op(trial.random(), shape), script, launch); }});
  };
  const auto add_invariance = [&](const std::string& name, Size size, const DeltaNetShape& shape, int num_cached) {
    cases.push_back({"delta-net/" + name, size, [=](Trial& trial) {
                       check_sequence_invariance(trial, delta_net_op(trial.random(), shape), num_cached);
                     }});
  };
  const auto add_rounds = [&](const std::string& name, Size size, DeltaNetShape shape, int max_drafts,
                              const Script& script, Launch launch) {
    shape.max_drafts = max_drafts;
    cases.push_back({"delta-net/drafts-" + name, size,
                     [=](Trial& trial) { check_rounds(trial, delta_net_op(trial.random(), shape), script, launch); }});
  };
  constexpr DeltaNetShape kGrouped{.num_key_heads = 2, .num_value_heads = 6, .head_size = 128, .conv_taps = 4};
  constexpr DeltaNetShape kUngrouped{.num_key_heads = 2, .num_value_heads = 2, .head_size = 128, .conv_taps = 4};
  add("recurrent", Size::kSmall, kGrouped, {{{{0, 1}}}, {{{0, 1}}}, {{{1, 16}, {0, 2}}}, {{{0, 5}, {1, 1, true}}}});
  add("chunked", Size::kSmall, kGrouped, {{{{0, 17}}}, {{{0, 64}}}, {{{0, 65, true}}}});
  add("mixed", Size::kSmall, kGrouped, short_script());
  add("head20-2-taps", Size::kSmall, {1, 3, 20, 2}, short_script());
  cases.back().host_only = true;
  add("mixed-long", Size::kLarge, kGrouped, long_script());
  add("replayed", Size::kSmall, kUngrouped, replay_script(), Launch::kReplayed);
  add("32-sequences", Size::kLarge, kGrouped, crowd_script(32, 70));
  cases.push_back({"delta-net/nearly-orthogonal", Size::kLarge, [=](Trial& trial) {
                     const Script starts(6, {{{0, 17, true}}});
                     check_script(trial, delta_net_op(trial.random(), kGrouped, FirstRow::kNearlyOrthogonal), starts,
                                  Launch::kDirect);
                   }});
  add_invariance("invariant-from-start", Size::kSmall, kUngrouped, 0);
  add_invariance("invariant", Size::kLarge, kGrouped, 58);
  add_rounds("alone", Size::kSmall, kUngrouped, kMaxDrafts, rounds_script(1, kMaxDrafts, 1), Launch::kDirect);
  add_rounds("up-to-3", Size::kSmall, kGrouped, 3, rounds_script(2, 3, 20), Launch::kReplayed);
  add_rounds("together", Size::kLarge, kGrouped, kMaxDrafts, rounds_script(4, kMaxDrafts, 15), Launch::kReplayed);
  add_rounds("head20-2-taps", Size::kSmall, {1, 3, 20, 2}, kMaxDrafts, rounds_script(3, kMaxDrafts, 2),
             Launch::kDirect);
  cases.back().host_only = true;
  // The restart claims the old sequence's drafts, which position 0 overrules.
  add_rounds("stale-log", Size::kSmall, kGrouped, 7,
             {{{{0, 8, false, 0, 7}}}, {{{0, 3, true, 2, 2}}}, {{{0, 1, false, 1}}}}, Launch::kDirect);
  for (const ModelShape& model : kModels) {
    const std::string name = model.name;
    add(name + "-prefill", Size::kLarge, model.delta_net, {{{{0, 512}}}, {{{0, 1}}}, {{{0, 32}}}});
    add(name + "-32-sequences", Size::kLarge, model.delta_net, crowd_script(32, 6));
    add_rounds(name, Size::kLarge, model.delta_net, 7, rounds_script(2, 7, 20), Launch::kReplayed);
    add_invariance(name + "-invariant", Size::kLarge, model.delta_net, 20);
  }
}

}  // namespace outrider::kernels::selftest
