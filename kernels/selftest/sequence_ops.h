// The checks for ops that carry a cache from step to step. A cache's layout is private, so only outputs are compared.
#pragma once

#include "kernels/selftest/trial.h"

namespace outrider::kernels::selftest {

// The next rows of the sequence in a slot.
struct Piece {
  int slot = 0;
  int num_rows = 0;
  bool restarts = false;  // a new sequence takes over the slot, and the old one's pages are free for reuse
};

struct ScriptStep {
  std::vector<Piece> pieces;
  bool checked = true;  // false for a step that only fills the KV cache
};

using Script = std::vector<ScriptStep>;

// Runs and sizes of both kinds, alone and mixed, across page and chunk boundaries, and with a slot reused.
Script short_script();
Script long_script();
// Many sequences of different lengths, decoded together.
Script crowd_script(int num_sequences, int max_prompt_tokens);
// Steps of like sizes but different runs, so that a recording is replayed on other layouts.
Script replay_script();
// Unchecked steps that bring a slot to this length.
Script filling_script(int slot, int num_tokens);

// Queues the op. In unchecked steps the reference gets a null output, which attention takes as leave to skip it.
using SequenceCall = std::function<void(Activations input, Activations output)>;

struct SequenceOp {
  int input_width = 0;
  int output_width = 0;
  StepLimits shapes;  // only the op's own shape is set
  Tolerance tolerance;
  std::function<SequenceCall(Rig& rig, int num_slots, int num_pages)> set_up;
};

void check_script(Trial& trial, const SequenceOp& op, const Script& script, Launch launch);

// After `num_cached` tokens, 16 more must give the same bits in one step, in 16, in fours, and in fours among others.
void check_sequence_invariance(Trial& trial, const SequenceOp& op, int num_cached);

}  // namespace outrider::kernels::selftest
