#include "engine/scheduler/rehearsal.h"

#include <algorithm>

#include "engine/sampling/sampler.h"

namespace outrider::engine {

Rehearsal::Rehearsal(StepShape shape, const SamplingParams& sampling, int vocab_size, Caches& caches)
    : caches_(caches) {
  const Request request{.sampling = sampling};
  Sampler sampler(request, {});
  for (int run = 0; run < shape.num_runs; ++run) {
    const int slot = caches.slots.allocate();
    const int num_drafts = (shape.num_drafts + shape.num_runs - 1 - run) / shape.num_runs;
    const int num_rows = shape.rows_per_run + num_drafts;
    layout_.runs.push_back({num_rows, shape.first_position, slot, static_cast<int>(layout_.pages.size()), num_drafts});
    for (int page = 0; page < pages_for(shape.first_position + num_rows); ++page) {
      layout_.pages.push_back(caches.pages.allocate());
    }
    // Tokens differ, so that rows spread over the experts.
    for (int row = 0; row < num_rows; ++row) {
      if (row >= shape.rows_per_run - 1) layout_.output_rows.push_back(layout_.num_rows());
      layout_.tokens.push_back(static_cast<TokenId>(kernels::mix_bits(layout_.tokens.size() + 1) % vocab_size));
    }
    samples_.push_back(sampler.next({}, /*has_unseen_token=*/false, slot));
    sampler.add_verification({}, std::span(layout_.tokens).last(num_drafts), samples_);
  }
  // Only now has the page table stopped moving.
  size_t first_row = 0;
  for (const kernels::Run& run : layout_.runs) {
    if (run.num_drafts > 0) {
      draft_requests_.push_back(
          {.slot = run.slot,
           .anchor = layout_.tokens[first_row],
           .position = run.first_position,
           .pages = std::span(layout_.pages).subspan(run.first_page, pages_for(run.first_position + run.num_rows)),
           .num_drafts = run.num_drafts,
           .sampling = sampler.settings(0, run.slot)});
    }
    first_row += run.num_rows;
  }
}

Rehearsal::~Rehearsal() {
  for (const kernels::Run& run : layout_.runs) caches_.slots.release(run.slot);
  for (const int32_t page : layout_.pages) caches_.pages.release(page);
}

void Rehearsal::run(Stepper& stepper, int num_steps) const {
  int num_launched = 0;
  for (int num_collected = 0; num_collected < num_steps; ++num_collected) {
    for (; num_launched < std::min(num_steps, num_collected + stepper.max_queued_steps()); ++num_launched) {
      stepper.launch(layout_, samples_);
    }
    stepper.collect();
  }
}

void Rehearsal::draft(Drafter& drafter) const {
  if (drafter.info().is_on_device && !draft_requests_.empty()) static_cast<void>(drafter.propose(draft_requests_));
}

void warm_up(Stepper& stepper, Caches& caches, const kernels::StepLimits& limits) {
  const auto rehearse = [&](StepShape shape, int num_steps) {
    Rehearsal(shape, {}, limits.vocab_size, caches).run(stepper, num_steps);
  };
  // A synchronous backend records nothing, and a full step of a large model would take it many seconds.
  if (stepper.max_queued_steps() == 1) return rehearse({}, 1);

  const int max_rows = std::min(limits.max_rows, limits.max_context_tokens - 1);
  for (int num_rows = max_rows; num_rows > 1; num_rows = (num_rows + 1) / 2) rehearse({.rows_per_run = num_rows}, 1);
  if (limits.attention && limits.attention->is_bidirectional) return;  // an encoder never decodes
  for (int num_runs = 1; num_runs < 2 * limits.max_runs; num_runs *= 2) {
    rehearse({.num_runs = std::min(num_runs, limits.max_runs), .first_position = 1}, kernels::kMaxQueuedSteps);
  }
}

}  // namespace outrider::engine
