#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "engine/cache/snapshot_points.h"

namespace outrider::engine {
namespace {

// Its last token is sampled but never computed.
bool will_need_another_page(const Sequence& sequence) {
  return pages_for(sequence.max_tokens - 1) > sequence.num_reserved_pages;
}

std::span<const TokenId> prompt_of(const Sequence& sequence) {
  return std::span(sequence.tokens).first(sequence.num_prompt_tokens);
}

std::span<const TokenId> reusable_prompt(const Sequence& sequence) {
  return prompt_of(sequence).first(sequence.num_prompt_tokens - 1);
}

}  // namespace

Scheduler::Scheduler(StepBudget budget, Caches& caches) : budget_(budget), caches_(caches), governor_(caches) {
  budget_.max_outputs = std::max(budget_.max_outputs, caches.slots.capacity());
}

void Scheduler::add(Sequence& sequence) { waiting_.emplace(sequence.id, &sequence); }

void Scheduler::remove(Sequence& sequence) {
  waiting_.erase(sequence.id);
  if (running_.erase(sequence.id) == 0) return;
  governor_.dismiss(sequence);
  has_memory_to_give_back_ = is_short_of_memory_;
}

void Scheduler::preempt(Sequence& sequence) {
  running_.erase(sequence.id);
  governor_.dismiss(sequence);
  if (sequence.is_ending) return;
  add(sequence);
  ++num_pauses_;
}

// Oldest first, so that those which give way are never in the step already.
std::vector<Sequence*> Scheduler::begin_step() {
  governor_.forget_denial();
  std::vector<Sequence*> sequences;
  for (auto next = running_.begin(); next != running_.end(); ++next) {
    Sequence& sequence = *next->second;
    if (sequence.is_resting() || !sequence.is_decoding() || !make_room_to_grow(sequence)) continue;
    governor_.reserve_pages(sequence, pages_for(sequence.num_wanted()));
    sequences.push_back(&sequence);
  }
  return sequences;
}

int Scheduler::cover(Sequence& sequence, int num_positions) {
  const int num_wanted_pages = pages_for(sequence.num_computed + num_positions);
  if (const int num_more = num_wanted_pages - sequence.num_reserved_pages;
      num_more > 0 && governor_.has_room_for_pages(num_more)) {
    governor_.reserve_pages(sequence, num_wanted_pages);
  }
  governor_.fill_pages(sequence, sequence.num_reserved_pages);
  return std::min(num_positions, sequence.num_reserved_pages * kernels::kPageTokens - sequence.num_computed);
}

Step Scheduler::end_step(std::span<Sequence* const> decoding) {
  Step step;
  for (Sequence* sequence : decoding) add_run(step, *sequence, 1);
  // Pages that only the drafter needed may go to a prompt now, since its passes are queued before the step.
  for (Sequence* sequence : decoding) governor_.release_pages(*sequence, pages_for(sequence->num_computed));
  add_prefills(step);
  return step;
}

// Only now may one that ends give way, since two runs of one step must not share a slot.
void Scheduler::note_launch(const Step& step) {
  for (const StepEntry& entry : step.entries) {
    Sequence& sequence = *running_.at(entry.sequence_id);
    if (!entry.is_decode) governor_.offer_prompt(sequence);
    sequence.is_ending = entry.is_last;
  }
}

void Scheduler::settle(Sequence& sequence, int num_drafts, int num_accepted) {
  if (num_drafts == 0) return;
  sequence.num_computed -= num_drafts - num_accepted;
  sequence.num_accepted_drafts = num_accepted;
  governor_.release_pages(sequence, pages_for(sequence.num_computed));
}

std::vector<Sequence*> Scheduler::decoding() const {
  std::vector<Sequence*> sequences;
  for (const auto& [id, sequence] : running_) {
    if (!sequence->is_resting() && sequence->is_decoding()) sequences.push_back(sequence);
  }
  return sequences;
}

// Each prompt that could end in the step keeps a row of logits, scoring keeps half of them, and prompts keep most of
// the rows.
int Scheduler::num_spare_rows(int num_decoding) const {
  int num_prompts = 0;
  int num_open_slots = caches_.slots.num_free();
  int max_outputs = budget_.max_outputs;
  for (const auto& [id, sequence] : running_) {
    if (sequence->is_resting()) {
      ++num_open_slots;
    } else if (!sequence->is_decoding()) {
      ++num_prompts;
      if (sequence->num_unscored > 0) max_outputs = budget_.max_outputs / 2;
    }
  }
  num_prompts += std::min(static_cast<int>(waiting_.size()), num_open_slots);
  const int max_rows = num_prompts > 0 ? budget_.max_rows / 4 : budget_.max_rows;
  return std::max(std::min(max_rows, max_outputs - num_prompts) - num_decoding, 0);
}

void Scheduler::add_prefills(Step& step) {
  const int limit = row_limit(step.layout.num_rows());
  for (const auto& [id, sequence] : running_) {
    if (!sequence->is_resting() && !sequence->is_decoding()) add_chunk(step, *sequence, limit);
  }
  while (step.layout.num_rows() < limit && std::ssize(step.samples) < budget_.max_outputs) {
    Sequence* sequence = admit_next();
    if (sequence == nullptr) break;
    add_chunk(step, *sequence, limit);
  }
}

// As much of the sequence as the step has rows and logits for, up to its next snapshot.
void Scheduler::add_chunk(Step& step, Sequence& sequence, int max_rows) {
  prepare_to_share(sequence);
  int end = std::min({sequence.num_wanted(), sequence.num_computed + max_rows - step.layout.num_rows(),
                      sequence.next_output_position() + budget_.max_outputs - static_cast<int>(step.samples.size())});
  if (!sequence.snapshot_points.empty()) end = std::min(end, sequence.snapshot_points.front());
  if (sequence.is_one_run && end < sequence.num_wanted()) return;  // older ones go first, so its turn comes
  if (end > sequence.num_computed) add_run(step, sequence, end - sequence.num_computed);
}

// Streams wait for the whole step, so while there are any it is kept short, unless they would crowd prompts out.
int Scheduler::row_limit(int num_decode_rows) const {
  const int half = budget_.max_rows / 2;
  const int shared = budget_.max_shared_rows > 0 ? std::min(half, budget_.max_shared_rows) : half;
  const int limit = num_decode_rows > 0 && num_decode_rows <= shared / 2 ? shared : budget_.max_rows;
  const int whole_tiles = limit / budget_.row_tile * budget_.row_tile;
  return whole_tiles > num_decode_rows ? whole_tiles : limit;
}

void Scheduler::add_run(Step& step, Sequence& sequence, int num_rows) {
  const int num_drafts = static_cast<int>(sequence.drafts.size());
  governor_.fill_pages(sequence, pages_for(sequence.num_computed + num_rows + num_drafts));
  step.add_run(sequence, num_rows);
}

Sequence* Scheduler::youngest_resting() const {
  // One that ends loses nothing.
  for (const bool is_ending : {true, false}) {
    const auto found = std::find_if(running_.rbegin(), running_.rend(), [&](const auto& entry) {
      return entry.second->is_resting() && entry.second->is_ending == is_ending;
    });
    if (found != running_.rend()) return found->second;
  }
  return nullptr;
}

// The youngest keeps what it has and sits the step out, since an older one may end before it needs those pages.
bool Scheduler::make_room_to_grow(const Sequence& sequence) {
  while (!governor_.has_room_for_pages(pages_for(sequence.num_wanted()) - sequence.num_reserved_pages)) {
    if (governor_.abandon_import() || governor_.yield_snapshots()) continue;
    Sequence* victim = youngest_resting();
    if (victim == nullptr) victim = running_.rbegin()->second;
    if (victim == &sequence) return false;
    preempt(*victim);
  }
  return true;
}

// Resting sequences give way, but only if that could be enough.
bool Scheduler::make_room_to_admit(const Sequence& sequence) {
  int num_spare_pages = 0;  // or the newcomer would be pre-empted at once
  for (const auto& [id, other] : running_) {
    if (!other->is_resting() && will_need_another_page(*other)) ++num_spare_pages;
  }
  while (true) {
    const int num_pages = governor_.num_pages_to_admit(sequence, governor_.find_prefix(sequence)) + num_spare_pages;
    if (governor_.imported() != nullptr && !governor_.has_room_for_pages(num_pages)) {
      governor_.abandon_import();
      continue;
    }
    int num_possible_pages = governor_.num_unpromised_pages();
    for (const auto& [id, other] : running_) {
      if (other->is_resting()) num_possible_pages += other->num_reserved_pages;
    }
    if (num_pages > num_possible_pages) return false;
    if (governor_.has_free_slot() && governor_.has_room_for_pages(num_pages)) return true;
    if (governor_.yield_snapshots()) continue;
    Sequence* victim = youngest_resting();
    if (victim == nullptr) return false;
    preempt(*victim);
  }
}

// Has the sequence save its state where the next to be admitted parts from it, unless their prompts are the same.
void Scheduler::prepare_to_share(Sequence& sequence) const {
  const Sequence* next = first_waiting();
  if (next == nullptr || !sequence.cache_key || next->cache_key != sequence.cache_key) return;
  const int num_shared = count_common_tokens(reusable_prompt(*next), prompt_of(sequence));
  if (num_shared > kNegligibleTokens && num_shared + 1 < sequence.num_prompt_tokens) {
    governor_.add_branch_point(sequence, num_shared);
  }
}

// Whether a running sequence is about to offer much more of this one's prompt than the cache has now.
bool Scheduler::waits_for_shared_prefix(const Sequence& sequence) const {
  if (!governor_.uses_cache(sequence)) return false;
  const std::span<const TokenId> reusable = reusable_prompt(sequence);
  const int num_cached = governor_.find_prefix(sequence).num_tokens;
  for (const auto& [id, other] : running_) {
    if (other->is_resting() || other->cache_key != sequence.cache_key) continue;
    if (other->num_offered >= other->num_prompt_tokens) continue;
    const int num_shared = count_common_tokens(reusable, prompt_of(*other));
    const bool is_repeat = num_cached == 0 && num_shared == std::ssize(reusable);
    if (num_shared > other->num_offered && (num_shared - num_cached > kNegligibleTokens || is_repeat)) return true;
  }
  return false;
}

Sequence* Scheduler::first_waiting() const {
  const auto first = std::ranges::find_if(waiting_, [](const auto& entry) { return !entry.second->is_paused; });
  return first == waiting_.end() ? nullptr : first->second;
}

Sequence* Scheduler::admit_next() {
  Sequence* const first = first_waiting();
  if (first == nullptr || (caches_.slots.num_free() == 0 && youngest_resting() == nullptr)) return nullptr;
  Sequence& sequence = *first;
  if (is_short_of_memory_ && !sequence.has_started) return nullptr;
  // An unseen token went with the slot that it was pre-empted from; the host will have it within a step.
  if (sequence.num_unseen > 0 || waits_for_shared_prefix(sequence) || !make_room_to_admit(sequence)) return nullptr;
  governor_.admit(sequence, governor_.find_prefix(sequence));
  running_.insert(waiting_.extract(sequence.id));
  if (!std::exchange(sequence.has_started, true)) count_start(sequence);
  return &sequence;
}

void Scheduler::count_start(Sequence& sequence) {
  sequence.num_cached_tokens = sequence.num_computed;
  num_cached_prompt_tokens_ += sequence.num_cached_tokens;
  if (sequence.cache_key) ++num_cache_lookups_;
  if (sequence.num_cached_tokens > 0) ++num_cache_hits_;
}

void Scheduler::grow_ahead() {
  if (!is_short_of_memory_) governor_.grow_ahead(pages_for(budget_.max_rows) + caches_.slots.capacity());
}

void Scheduler::set_memory_shortage(bool is_short) {
  if (std::exchange(is_short_of_memory_, is_short) == is_short) return;
  governor_.set_caching(!is_short);
  has_memory_to_give_back_ = is_short;
}

void Scheduler::give_memory_back() {
  std::vector<Sequence*> sequences;
  sequences.reserve(running_.size());
  for (const auto& [id, sequence] : running_) sequences.push_back(sequence);
  governor_.shrink_pools(sequences);
  has_memory_to_give_back_ = false;
}

int64_t Scheduler::num_waiting_tokens() const {
  int64_t num_tokens = 0;
  for (const auto& [id, sequence] : waiting_) num_tokens += std::ssize(sequence->tokens);
  return num_tokens;
}

void Scheduler::report(EngineStats& stats) const {
  int num_tokens = 0;
  for (const auto& [id, sequence] : running_) num_tokens += sequence->num_computed;
  // Sequences may share pages.
  stats.num_context_tokens_used = std::min(num_tokens, governor_.num_held_pages() * kernels::kPageTokens);
  stats.num_idle_cached_tokens = governor_.num_idle_pages() * kernels::kPageTokens;
  stats.num_queued = static_cast<int>(waiting_.size());
  stats.num_cached_prompt_tokens = num_cached_prompt_tokens_;
  stats.num_cache_lookups = num_cache_lookups_;
  stats.num_cache_hits = num_cache_hits_;
  stats.num_evictions = governor_.num_evictions();
  stats.num_pauses = num_pauses_;
  stats.is_short_of_memory = is_short_of_memory_ || governor_.was_denied();
}

}  // namespace outrider::engine
