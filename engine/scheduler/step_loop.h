// Carries jobs through the scheduler's steps, and hands their tokens to their readers.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/scheduler/job.h"
#include "engine/scheduler/rounds.h"
#include "engine/scheduler/scheduler.h"
#include "engine/scheduler/stepper.h"

namespace outrider::engine {

// One thread calls everything but submit and stats. Steps without drafts overlap: the next is queued before the host
// has seen the last one's tokens. A step with drafts is queued alone, since where the next begins depends on it.
class StepLoop {
 public:
  StepLoop(Stepper& stepper, Caches& caches, StepBudget budget, const JobContext& context, Drafter* drafter = nullptr,
           Drafting drafting = {});

  // As Engine::submit.
  [[nodiscard]] std::unique_ptr<Generation> submit(Request request, std::function<void()> on_output);
  // All but the memory.
  [[nodiscard]] EngineStats stats() const;

  // Takes in the news, tops up the device's queue, and collects the oldest step. False if there was no step; there
  // will be none until the doorbell rings.
  bool advance();
  [[nodiscard]] Doorbell& doorbell() const { return *doorbell_; }

  // Delivers the steps that are still queued, which leaves the device idle.
  void drain();
  // Finishes every request, now and from now on, for this reason. `advance` must not be called again.
  void shut_down(FinishReason reason, const std::string& error);

 private:
  struct QueuedStep {
    Step step;
    Round round;  // its entries are those of the step's first runs
  };
  struct Delivery {
    std::shared_ptr<Channel> channel;
    uint64_t sequence_id = 0;
    Output output;
  };

  void take_news();
  bool launch_step();
  void collect_step();
  void deliver();
  void apply(const StepEntry& entry, const kernels::Run& run, std::span<kernels::SampleResult> results,
             Clock::time_point now);
  void count_time(const QueuedStep& queued, Clock::time_point now);
  void publish_stats();

  Stepper& stepper_;
  Scheduler scheduler_;
  std::optional<Rounds> rounds_;
  JobContext context_;
  std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::map<uint64_t, std::unique_ptr<Job>> jobs_;
  uint64_t next_id_ = 0;
  std::deque<QueuedStep> queued_;
  std::vector<Delivery> deliveries_;
  std::optional<Clock::time_point> counted_until_;  // empty while idle
  EngineStats totals_;

  mutable std::mutex mutex_;  // guards the rest
  std::vector<std::unique_ptr<Job>> arrivals_;
  EngineStats published_;
  std::optional<Finish> shutdown_;
};

}  // namespace outrider::engine
