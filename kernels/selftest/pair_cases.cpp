// Cases for pair_with_previous and remember.
#include "kernels/host/host_backend.h"
#include "kernels/selftest/cases.h"
#include "kernels/selftest/sequence_ops.h"

namespace outrider::kernels::selftest {
namespace {

SequenceOp pair_op(Random& random, int width, bool has_norm = true) {
  const std::vector<float> norm_weight = random.normals(width, 1, 0.2F);
  const uint64_t seed = random.bits();
  const auto set_up = [=](Rig& rig, int num_slots, int /*num_pages*/) -> SequenceCall {
    const Buffer embedded = rig.activation_buffer(width);
    rig.write(embedded, Random(seed).activations(rig.limits().max_rows, width));
    const size_t item_bytes = aligned_bytes(dtype_bytes(embedded.type, width) * kInvariantRows);
    PairOp op{.embedded = embedded.activations(),
              .hidden = {.width = width, .memory = rig.pool(num_slots, item_bytes)},
              .norm_weight = has_norm ? rig.constants(norm_weight) : nullptr,
              .epsilon = kEpsilon};
    return [op, &rig](Activations input, Activations output) mutable {
      op.hidden.rows = input;
      op.output = output;
      rig.backend().pair_with_previous(op);
      rig.backend().remember(op.hidden);
    };
  };
  return {width, 2 * width, {}, kProductTolerance.unquantized(), set_up};
}

}  // namespace

void add_pair_cases(std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, Size size, int width, const Script& script, Launch launch) {
    cases.push_back({"pair/" + name, size,
                     [=](Trial& trial) { check_script(trial, pair_op(trial.random(), width), script, launch); }});
  };
  add("mixed", Size::kSmall, 200, short_script(), Launch::kDirect);
  add("replayed", Size::kSmall, 256, replay_script(), Launch::kReplayed);
  add("rejected-drafts", Size::kSmall, 256, rounds_script(3, kMaxDrafts, 16), Launch::kReplayed);
  cases.push_back({"pair/without-norm", Size::kSmall, [](Trial& trial) {
                     check_script(trial, pair_op(trial.random(), 200, /*has_norm=*/false), short_script(),
                                  Launch::kDirect);
                   }});
  add("27b", Size::kLarge, kDenseModel.width, long_script(), Launch::kDirect);
}

}  // namespace outrider::kernels::selftest
