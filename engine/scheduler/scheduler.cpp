#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

namespace outrider::engine {
namespace {

// Its last token is sampled but never computed.
bool will_need_another_page(const Sequence& sequence) {
  return pages_for(sequence.max_tokens - 1) > sequence.num_reserved_pages;
}

}  // namespace

void Scheduler::add(Sequence& sequence) { waiting_.emplace(sequence.id, &sequence); }

void Scheduler::remove(Sequence& sequence) {
  waiting_.erase(sequence.id);
  if (running_.erase(sequence.id) == 0) return;
  release_pages(sequence, 0);
  caches_.slots.release(sequence.slot);
  sequence.slot = -1;
  sequence.num_computed = 0;
  sequence.num_accepted_drafts = 0;
}

void Scheduler::preempt(Sequence& sequence) {
  remove(sequence);
  add(sequence);
}

// Oldest first, so that those which give way are never in the step already.
std::vector<Sequence*> Scheduler::begin_step() {
  std::vector<Sequence*> sequences;
  for (auto next = running_.begin(); next != running_.end(); ++next) {
    Sequence& sequence = *next->second;
    if (sequence.is_paused || !sequence.is_decoding() || !make_room_to_grow(sequence)) continue;
    reserve_pages(sequence, pages_for(sequence.num_wanted()));
    sequences.push_back(&sequence);
  }
  return sequences;
}

int Scheduler::cover(Sequence& sequence, int num_positions) {
  const int num_pages = std::clamp(pages_for(sequence.num_computed + num_positions), sequence.num_reserved_pages,
                                   sequence.num_reserved_pages + num_unreserved_pages());
  reserve_pages(sequence, num_pages);
  fill_pages(sequence, num_pages);
  return std::min(num_positions, num_pages * kernels::kPageTokens - sequence.num_computed);
}

Step Scheduler::end_step(std::span<Sequence* const> decoding) {
  Step step;
  for (Sequence* sequence : decoding) add_run(step, *sequence, 1);
  // Pages that only the drafter needed may go to a prompt now, since its passes are queued before the step.
  for (Sequence* sequence : decoding) release_pages(*sequence, pages_for(sequence->num_computed));
  add_prefills(step);
  // Only now, since two runs of one step must not share a slot or a page.
  for (const StepEntry& entry : step.entries) {
    if (entry.is_last) remove(*running_.at(entry.sequence_id));
  }
  return step;
}

void Scheduler::settle(Sequence& sequence, int num_drafts, int num_accepted) {
  if (num_drafts == 0) return;
  sequence.num_computed -= num_drafts - num_accepted;
  sequence.num_accepted_drafts = num_accepted;
  release_pages(sequence, pages_for(sequence.num_computed));
}

std::vector<Sequence*> Scheduler::decoding() const {
  std::vector<Sequence*> sequences;
  for (const auto& [id, sequence] : running_) {
    if (!sequence->is_paused && sequence->is_decoding()) sequences.push_back(sequence);
  }
  return sequences;
}

// Each prompt that could end in the step keeps a row of logits, and prompts keep most of the rows.
int Scheduler::num_spare_rows(int num_decoding) const {
  int num_prompts = 0;
  int num_open_slots = caches_.slots.num_free();
  for (const auto& [id, sequence] : running_) {
    if (sequence->is_paused) {
      ++num_open_slots;
    } else if (!sequence->is_decoding()) {
      ++num_prompts;
    }
  }
  num_prompts += std::min(num_waiting(), num_open_slots);
  const int max_rows = num_prompts > 0 ? budget_.max_rows / 4 : budget_.max_rows;
  return std::max(std::min(max_rows, budget_.max_outputs - num_prompts) - num_decoding, 0);
}

void Scheduler::add_prefills(Step& step) {
  const int limit = row_limit(step.layout.num_rows());
  const auto add_chunk = [&](Sequence& sequence) {
    const int num_rows = std::min(sequence.num_wanted() - sequence.num_computed, limit - step.layout.num_rows());
    if (num_rows > 0) add_run(step, sequence, num_rows);
  };
  for (const auto& [id, sequence] : running_) {
    if (!sequence->is_paused && !sequence->is_decoding()) add_chunk(*sequence);
  }
  while (step.layout.num_rows() < limit) {
    Sequence* sequence = admit_next();
    if (sequence == nullptr) break;
    add_chunk(*sequence);
  }
}

// Streams wait for the whole step, so while there are any it is kept to half, unless they would crowd prompts out.
int Scheduler::row_limit(int num_decode_rows) const {
  const bool is_halved = num_decode_rows > 0 && num_decode_rows <= budget_.max_rows / 4;
  const int limit = is_halved ? budget_.max_rows / 2 : budget_.max_rows;
  const int whole_tiles = limit / budget_.row_tile * budget_.row_tile;
  return whole_tiles > num_decode_rows ? whole_tiles : limit;
}

void Scheduler::add_run(Step& step, Sequence& sequence, int num_rows) {
  kernels::StepLayout& layout = step.layout;
  StepEntry entry{.sequence_id = sequence.id, .is_decode = sequence.is_decoding()};
  const int begin = sequence.num_computed;
  const int end = begin + num_rows;
  const std::vector<TokenId> drafts = std::exchange(sequence.drafts, {});
  const int num_drafts = static_cast<int>(drafts.size());
  const bool has_unseen_token = sequence.num_unseen > 0;

  const int num_pages = pages_for(end + num_drafts);
  fill_pages(sequence, num_pages);
  layout.runs.push_back({num_rows + num_drafts, begin, sequence.slot, static_cast<int>(layout.pages.size()), num_drafts,
                         std::exchange(sequence.num_accepted_drafts, 0)});
  layout.pages.insert(layout.pages.end(), sequence.pages.begin(), sequence.pages.begin() + num_pages);
  if (has_unseen_token) {
    layout.tokens.push_back(kernels::kLastSampled);
  } else {
    layout.tokens.insert(layout.tokens.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  }
  layout.tokens.insert(layout.tokens.end(), drafts.begin(), drafts.end());
  sequence.num_computed = end + num_drafts;

  if (end == sequence.num_wanted()) {
    entry.samples = end < sequence.max_tokens;
    entry.is_last = end + 1 >= sequence.max_tokens;
  }
  if (entry.samples) {
    for (int row = layout.num_rows() - 1 - num_drafts; row < layout.num_rows(); ++row)
      layout.output_rows.push_back(row);
    step.samples.push_back(sequence.sampler.next(sequence.tokens, has_unseen_token, sequence.slot));
    sequence.sampler.add_verification(sequence.tokens, drafts, step.samples);
    ++sequence.num_unseen;
  }
  step.entries.push_back(entry);
}

void Scheduler::reserve_pages(Sequence& sequence, int num_pages) {
  num_reserved_pages_ += num_pages - sequence.num_reserved_pages;
  sequence.num_reserved_pages = num_pages;
}

void Scheduler::fill_pages(Sequence& sequence, int num_pages) {
  while (std::ssize(sequence.pages) < num_pages) sequence.pages.push_back(caches_.pages.allocate());
}

void Scheduler::release_pages(Sequence& sequence, int num_kept_pages) {
  for (; std::ssize(sequence.pages) > num_kept_pages; sequence.pages.pop_back())
    caches_.pages.release(sequence.pages.back());
  reserve_pages(sequence, num_kept_pages);
}

Sequence* Scheduler::youngest_paused() const {
  const auto found =
      std::find_if(running_.rbegin(), running_.rend(), [](const auto& entry) { return entry.second->is_paused; });
  return found == running_.rend() ? nullptr : found->second;
}

// The youngest keeps what it has and sits the step out, since an older one may end before it needs those pages.
bool Scheduler::make_room_to_grow(const Sequence& sequence) {
  while (pages_for(sequence.num_wanted()) - sequence.num_reserved_pages > num_unreserved_pages()) {
    Sequence* victim = youngest_paused();
    if (victim == nullptr) victim = running_.rbegin()->second;
    if (victim == &sequence) return false;
    preempt(*victim);
  }
  return true;
}

// Paused sequences give way, but only if that is enough.
bool Scheduler::make_room_to_admit(const Sequence& sequence) {
  int num_needed_pages = pages_for(sequence.num_wanted());
  int num_paused = 0;
  int num_paused_pages = 0;
  for (const auto& [id, other] : running_) {
    if (other->is_paused) {
      ++num_paused;
      num_paused_pages += other->num_reserved_pages;
    } else if (will_need_another_page(*other)) {
      ++num_needed_pages;  // or the newcomer would be pre-empted at once
    }
  }
  if (caches_.slots.num_free() + num_paused == 0) return false;
  if (num_unreserved_pages() + num_paused_pages < num_needed_pages) return false;
  while (caches_.slots.num_free() == 0 || num_unreserved_pages() < num_needed_pages) preempt(*youngest_paused());
  return true;
}

Sequence* Scheduler::admit_next() {
  const auto first = std::ranges::find_if(waiting_, [](const auto& entry) { return !entry.second->is_paused; });
  if (first == waiting_.end()) return nullptr;
  Sequence& sequence = *first->second;
  // An unseen token went with the slot that it was pre-empted from; the host will have it within a step.
  if (sequence.num_unseen > 0 || !make_room_to_admit(sequence)) return nullptr;
  sequence.slot = caches_.slots.allocate();
  reserve_pages(sequence, pages_for(sequence.num_wanted()));
  running_.insert(waiting_.extract(first));
  return &sequence;
}

void Scheduler::grow_ahead() { caches_.pages.grow_ahead(pages_for(budget_.max_rows) + caches_.slots.capacity()); }

int Scheduler::num_cached_tokens() const {
  int num_tokens = 0;
  for (const auto& [id, sequence] : running_) num_tokens += sequence->num_computed;
  return num_tokens;
}

}  // namespace outrider::engine
