// The checks for ops that carry a cache from step to step. A cache's layout is private, so only outputs are compared.
#pragma once

#include "kernels/selftest/scripts.h"
#include "kernels/selftest/trial.h"

namespace outrider::kernels::selftest {

// Queues the op. In unchecked steps the reference gets a null output, which attention takes as leave to skip it.
using SequenceCall = std::function<void(Activations input, Activations output)>;

struct SequenceOp {
  int input_width = 0;
  int output_width = 0;
  StepLimits shapes;  // only the op's own shape is set
  Tolerance tolerance;
  std::function<SequenceCall(Rig& rig, int num_slots, int num_pages)> set_up;
  std::function<void(Random&, Table&)> edit_step_inputs;  // optional; the inputs are random otherwise
};

void check_script(Trial& trial, const SequenceOp& op, const Script& script, Launch launch);

// As check_script, and then every row that was kept must have the bits that plain decoding gives it.
void check_rounds(Trial& trial, const SequenceOp& op, const Script& script, Launch launch);

// After `num_cached` tokens, 16 more must give the same bits in one step, in 16, in fours, and in fours among others.
void check_sequence_invariance(Trial& trial, const SequenceOp& op, int num_cached);

}  // namespace outrider::kernels::selftest
