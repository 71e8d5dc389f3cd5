// A step as the scheduler makes it: what the device gets, and what it means for each sequence.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/scheduler/sequence.h"
#include "kernels/step.h"

namespace outrider::engine {

// What one of a step's runs means for its sequence.
struct StepEntry {
  uint64_t sequence_id = 0;
  bool is_decode = false;
  bool follows_unseen_token = false;  // its input is one that the step before samples
  bool is_last = false;               // the sequence ends by length with this step
  int first_sample = 0;               // its requests in Step::samples: those that score, and then those that choose
  int num_scored = 0;
  int num_chosen = 0;  // none, or one and one more for each of the run's drafts
};

struct Step {
  kernels::StepLayout layout;
  std::vector<kernels::SampleRequest> samples;
  std::vector<StepEntry> entries;  // one for each run; those that decode come first

  // Adds the sequence's next `num_rows` tokens and its drafts, which its pages cover, and counts them as computed.
  void add_run(Sequence& sequence, int num_rows);
};

}  // namespace outrider::engine
