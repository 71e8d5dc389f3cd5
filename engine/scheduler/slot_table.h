// Which sequence each of the slots in engine/slots.h names. These are not the slots of recurrent state.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/adapters/scales.h"
#include "engine/cache/prefix_cache.h"
#include "engine/scheduler/job.h"
#include "engine/slots.h"

namespace outrider::engine {

// The tokens that were computed. The cache may have lost some of their state since.
struct SlotSequence {
  [[nodiscard]] Prefix prefix() const { return {adapter_cache_key(adapter_scales), tokens}; }

  std::vector<TokenId> tokens;
  int num_prompt_tokens = 0;  // of those
  std::vector<float> adapter_scales;
};

// The engine's thread calls everything but the first two methods.
class SlotTable {
 public:
  SlotTable(int num_slots, int context_tokens);

  [[nodiscard]] int num_slots() const { return static_cast<int>(slots_.size()); }
  // As of the last `publish`.
  [[nodiscard]] std::vector<SlotStatus> list() const;

  // A job that names a slot has it from its arrival, and one that takes any is given one when it first runs.
  void note_arrival(Job& job);
  void note_launch(Job& job);
  // For every job, before the scheduler removes its sequence.
  void note_end(const Job& job);
  void publish();

  // Calls `then` once the jobs that the slot has now have ended, which may be at once.
  void when_free(int slot_id, std::function<void()> then);
  // Never null.
  [[nodiscard]] std::shared_ptr<const SlotSequence> sequence(int slot_id) const { return slots_.at(slot_id).sequence; }
  void set_sequence(int slot_id, SlotSequence sequence);
  // The most of the slot's first tokens that another slot has too.
  [[nodiscard]] int num_shared_tokens(int slot_id) const;

 private:
  struct Waiter {
    std::vector<const Job*> jobs;
    std::function<void()> then;
  };
  struct Slot {
    std::vector<const Job*> jobs;  // in the order that they came
    std::vector<Waiter> waiters;
    std::shared_ptr<const SlotSequence> sequence = std::make_shared<SlotSequence>();
    std::optional<SlotTask> last_task;
    uint64_t use_time = 0;
  };

  [[nodiscard]] int choose_slot(const Job& job) const;
  void enter(Job& job, int slot_id);
  void keep_within_limit();

  std::vector<Slot> slots_;
  int64_t max_tokens_;
  uint64_t time_ = 0;
  mutable std::mutex mutex_;  // guards published_
  std::vector<SlotStatus> published_;
};

}  // namespace outrider::engine
