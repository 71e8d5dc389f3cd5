#include "engine/scheduler/scheduler.h"

#include <algorithm>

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
  for (const int32_t page : sequence.pages) caches_.pages.release(page);
  caches_.slots.release(sequence.slot);
  num_reserved_pages_ -= sequence.num_reserved_pages;
  sequence.pages.clear();
  sequence.slot = -1;
  sequence.num_reserved_pages = 0;
  sequence.num_computed = 0;
}

void Scheduler::preempt(Sequence& sequence) {
  remove(sequence);
  add(sequence);
}

Step Scheduler::next_step() {
  Step step;
  add_decodes(step);
  add_prefills(step);
  // Only now, since two runs of one step must not share a slot or a page.
  for (const StepEntry& entry : step.entries) {
    if (entry.is_last) remove(*running_.at(entry.sequence_id));
  }
  return step;
}

// Oldest first, so that those which give way are never in the step already.
void Scheduler::add_decodes(Step& step) {
  for (auto next = running_.begin(); next != running_.end(); ++next) {
    Sequence& sequence = *next->second;
    if (sequence.is_paused || !sequence.is_decoding() || !make_room_to_grow(sequence)) continue;
    reserve_pages(sequence);
    add_run(step, sequence, 1);
  }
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
  const bool has_unseen_token = sequence.num_unseen > 0;

  while (std::ssize(sequence.pages) < pages_for(end)) sequence.pages.push_back(caches_.pages.allocate());
  layout.runs.push_back({num_rows, begin, sequence.slot, static_cast<int>(layout.pages.size())});
  layout.pages.insert(layout.pages.end(), sequence.pages.begin(), sequence.pages.end());
  if (has_unseen_token) {
    layout.tokens.push_back(kernels::kLastSampled);
  } else {
    layout.tokens.insert(layout.tokens.end(), sequence.tokens.begin() + begin, sequence.tokens.begin() + end);
  }
  sequence.num_computed = end;

  if (end == sequence.num_wanted()) {
    entry.samples = end < sequence.max_tokens;
    entry.is_last = end + 1 >= sequence.max_tokens;
  }
  if (entry.samples) {
    layout.output_rows.push_back(layout.num_rows() - 1);
    step.samples.push_back(sequence.sampler.next(sequence.tokens, has_unseen_token, sequence.slot));
    ++sequence.num_unseen;
  }
  step.entries.push_back(entry);
}

void Scheduler::reserve_pages(Sequence& sequence) {
  const int num_pages = pages_for(sequence.num_wanted());
  num_reserved_pages_ += num_pages - sequence.num_reserved_pages;
  sequence.num_reserved_pages = num_pages;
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
  reserve_pages(sequence);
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
