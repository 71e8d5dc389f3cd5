// Carries jobs through the scheduler's steps, and hands their tokens to their readers.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/sampling/mask_workers.h"
#include "engine/scheduler/errands.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/mailbox.h"
#include "engine/scheduler/rounds.h"
#include "engine/scheduler/scheduler.h"
#include "engine/scheduler/slot_table.h"
#include "engine/scheduler/stepper.h"

namespace outrider::engine {

// One thread calls everything but the first four methods. Steps without drafts overlap: the next is queued before the
// host has seen the last one's tokens. A step with drafts is queued alone, since where the next begins depends on it.
class StepLoop {
 public:
  StepLoop(Stepper& stepper, Caches& caches, StepBudget budget, const JobContext& context, Drafter* drafter = nullptr,
           Drafting drafting = {});

  // As Engine::submit.
  [[nodiscard]] std::unique_ptr<Generation> submit(Request request, std::function<void()> on_output);
  // All but the memory.
  [[nodiscard]] EngineStats stats() const { return mailbox_.stats(); }
  // While it lasts no request starts, the prefix cache is empty, and the pools keep only what running requests hold.
  void set_memory_shortage(bool is_short);
  // The errand runs between two steps, once the requests submitted before it have arrived. If the loop shuts down
  // first, it is destroyed instead. What it throws ends the loop.
  void post(std::function<void()> errand);

  // These two are for errands.
  [[nodiscard]] SlotTable& slots() { return slots_; }
  [[nodiscard]] Governor& governor() { return scheduler_.governor(); }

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
    Round round;                                                // its entries are those of the step's first runs
    std::optional<std::vector<kernels::SampleResult>> results;  // once fetched
  };
  struct Delivery {
    std::shared_ptr<Channel> channel;
    uint64_t sequence_id = 0;
    Output output;
  };

  void take_news();
  void retire(Job& job);
  void give_memory_back();
  bool launch_step();
  void add_masks(Step& step);
  void pool_rows(const Step& step);
  void fetch_results(QueuedStep& queued);
  void collect_step();
  void apply(const StepEntry& entry, const kernels::Run& run, std::span<kernels::SampleResult> scores,
             std::span<kernels::SampleResult> choices, Clock::time_point now);
  void count_step(const QueuedStep& queued, Clock::time_point now);
  void rest();
  void deliver();
  void publish_stats();
  // Null if it has ended.
  [[nodiscard]] Job* find_job(const StepEntry& entry) const;

  Stepper& stepper_;
  Scheduler scheduler_;
  std::optional<Rounds> rounds_;
  JobContext context_;
  std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  Mailbox mailbox_;
  Errands errands_;
  SlotTable slots_;
  MaskWorkers mask_workers_;
  std::atomic<bool> is_short_of_memory_ = false;
  std::map<uint64_t, std::unique_ptr<Job>> jobs_;
  uint64_t next_id_ = 0;
  uint64_t num_finished_ = 0;
  std::deque<QueuedStep> queued_;
  std::vector<Delivery> deliveries_;
  std::optional<Clock::time_point> counted_until_;  // empty while idle
  EngineStats totals_;
};

}  // namespace outrider::engine
