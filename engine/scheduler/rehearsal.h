// Steps on made-up tokens, outside the scheduler: for warming up and for profiling.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/cache/item_pool.h"
#include "engine/draft_policy.h"
#include "engine/drafter.h"
#include "engine/request.h"
#include "engine/scheduler/stepper.h"

namespace outrider::engine {

struct StepShape {
  int num_runs = 1;
  int rows_per_run = 1;
  int first_position = 0;  // the caches hold whatever was left in them, which costs the same to read
  int num_drafts = 0;      // rows to verify besides, dealt evenly to the runs
};

// One step, holding its slots and pages for as long as it lives. They must be free.
class Rehearsal {
 public:
  Rehearsal(StepShape shape, const SamplingParams& sampling, int vocab_size, Caches& caches);
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
  ~Rehearsal();

  // Runs it that many times, queued as the engine queues steps, and waits for the last.
  void run(Stepper& stepper, int num_steps) const;
  // Has the drafter draft as many tokens as the step verifies, and waits for nothing.
  void draft(Drafter& drafter) const;

 private:
  Caches& caches_;
  kernels::StepLayout layout_;
  std::vector<kernels::SampleRequest> samples_;
  std::vector<DraftRequest> draft_requests_;
};

// Runs steps of each size that a device treats apart, so that no request waits for a kernel to load or a slot to be
// mapped. The usual graphs are recorded too; a rarer mix of rows and runs records its own on first use, in a few
// milliseconds.
void warm_up(Stepper& stepper, Caches& caches, const kernels::StepLimits& limits);

// Does the same for rounds, and times them.
MeasuredCosts warm_up_rounds(Stepper& stepper, Caches& caches, const kernels::StepLimits& limits, Drafter& drafter);

}  // namespace outrider::engine
