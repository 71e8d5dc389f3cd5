#include "engine/scheduler/slot_table.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "engine/cache/snapshot_points.h"
#include "engine/slots/limits.h"

namespace outrider::engine {
namespace {

int count_shared(const Prefix& first, const Prefix& second) {
  return first.key == second.key ? count_common_tokens(first.tokens, second.tokens) : 0;
}

Prefix prefix_of(const Job& job) { return {adapter_cache_key(job.options().adapter_scales), job.sequence().tokens}; }

}  // namespace

SlotTable::SlotTable(int num_slots, int context_tokens)
    : slots_(num_slots), max_tokens_(max_slot_tokens(num_slots, context_tokens)), published_(num_slots) {}

std::vector<SlotStatus> SlotTable::list() const {
  const std::lock_guard lock(mutex_);
  return published_;
}

void SlotTable::note_arrival(Job& job) {
  if (job.slot_id() >= 0) enter(job, job.slot_id() % num_slots());
}

void SlotTable::note_launch(Job& job) {
  if (job.slot_id() == kAnySlot) enter(job, choose_slot(job));
}

void SlotTable::enter(Job& job, int slot_id) {
  job.set_slot_id(slot_id);
  slots_[slot_id].jobs.push_back(&job);
  slots_[slot_id].use_time = ++time_;
}

// An idle slot whose sequence the job mostly continues, so that a chat stays in one; or else the least recently used.
int SlotTable::choose_slot(const Job& job) const {
  const Prefix prefix = prefix_of(job);
  const auto rank = [&prefix](const Slot& slot) {
    const int num_shared = slot.jobs.empty() ? count_shared(slot.sequence->prefix(), prefix) : 0;
    const bool is_continued = 2 * num_shared > slot.sequence->num_prompt_tokens;
    return std::tuple(slot.jobs.size(), is_continued ? -num_shared : 0, slot.use_time);
  };
  std::vector<decltype(rank(slots_.front()))> ranks(slots_.size());
  std::ranges::transform(slots_, ranks.begin(), rank);
  return static_cast<int>(std::ranges::min_element(ranks) - ranks.begin());
}

void SlotTable::note_end(const Job& job) {
  if (job.slot_id() < 0) return;
  Slot& slot = slots_[job.slot_id()];
  std::erase(slot.jobs, &job);
  if (const std::span<const TokenId> tokens = job.computed_tokens(); !tokens.empty()) {
    const int num_prompt_tokens = std::min(job.sequence().num_prompt_tokens, static_cast<int>(tokens.size()));
    set_sequence(job.slot_id(), {{tokens.begin(), tokens.end()}, num_prompt_tokens, job.options().adapter_scales});
    slot.last_task = job.task();
  }
  for (Waiter& waiter : slot.waiters) {
    std::erase(waiter.jobs, &job);
    if (waiter.jobs.empty()) waiter.then();
  }
  std::erase_if(slot.waiters, [](const Waiter& waiter) { return waiter.jobs.empty(); });
}

void SlotTable::publish() {
  const std::lock_guard lock(mutex_);
  for (size_t id = 0; id < slots_.size(); ++id) {
    const Slot& slot = slots_[id];
    if (slot.jobs.empty()) {
      published_[id] = {false, static_cast<int>(slot.sequence->tokens.size()), slot.last_task};
    } else {
      published_[id] = {true, static_cast<int>(slot.jobs.front()->computed_tokens().size()), slot.jobs.front()->task()};
    }
  }
}

void SlotTable::when_free(int slot_id, std::function<void()> then) {
  Slot& slot = slots_.at(slot_id);
  if (slot.jobs.empty()) return then();
  slot.waiters.push_back({slot.jobs, std::move(then)});
}

void SlotTable::set_sequence(int slot_id, SlotSequence sequence) {
  Slot& slot = slots_.at(slot_id);
  slot.use_time = sequence.tokens.empty() ? 0 : ++time_;
  slot.sequence = std::make_shared<SlotSequence>(std::move(sequence));
  slot.last_task.reset();
  keep_within_limit();
}

void SlotTable::keep_within_limit() {
  int64_t num_tokens = 0;
  for (const Slot& slot : slots_) num_tokens += std::ssize(slot.sequence->tokens);
  while (num_tokens > max_tokens_) {
    Slot& oldest = *std::ranges::min_element(
        slots_, {}, [](const Slot& slot) { return std::pair(slot.sequence->tokens.empty(), slot.use_time); });
    num_tokens -= std::ssize(std::exchange(oldest.sequence, std::make_shared<SlotSequence>())->tokens);
  }
}

int SlotTable::num_shared_tokens(int slot_id) const {
  const Slot& slot = slots_.at(slot_id);
  const Prefix prefix = slot.sequence->prefix();
  int most = 0;
  for (const Slot& other : slots_) {
    if (&other != &slot) most = std::max(most, count_shared(prefix, other.sequence->prefix()));
    for (const Job* job : other.jobs) most = std::max(most, count_shared(prefix, prefix_of(*job)));
  }
  return most;
}

}  // namespace outrider::engine
