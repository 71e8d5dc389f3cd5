// The policy: who runs, who waits, and which rows make up the next step. It knows no model, thread or clock.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/cache/item_pool.h"
#include "engine/scheduler/sequence.h"
#include "kernels/step.h"

namespace outrider::engine {

struct StepBudget {
  int max_rows = 0;     // no fewer than there are slots
  int row_tile = 1;     // a full step is a multiple of this many rows, where it has that many
  int max_outputs = 0;  // rows with logits; only drafts need more than there are slots
};

// What one of a step's runs means for its sequence.
struct StepEntry {
  uint64_t sequence_id = 0;
  bool is_decode = false;
  bool samples = false;  // once, and once more for each of the run's drafts
  bool is_last = false;  // the sequence ends by length with this step, and has left the scheduler
};

struct Step {
  kernels::StepLayout layout;
  std::vector<kernels::SampleRequest> samples;
  std::vector<StepEntry> entries;  // one for each run; those that decode come first
};

// Sequences are admitted in order of age, when a slot and pages for all their tokens are free. One that needs another
// page takes it from a paused sequence, or else from the youngest, which waits to be computed afresh. The oldest
// sequence that is not paused therefore always advances. Drafts get only the rows and pages that are left over.
class Scheduler {
 public:
  Scheduler(StepBudget budget, Caches& caches) : budget_(budget), caches_(caches) {}

  // The sequence fits the pool alone, and stays where it is until it has left.
  void add(Sequence& sequence);
  // Does nothing if it has left already.
  void remove(Sequence& sequence);

  // The sequences that will decode in the next step. At most one earlier step may have results not yet accepted, and
  // that one has no drafts.
  [[nodiscard]] std::vector<Sequence*> begin_step();
  // Gives one of them pages for up to `num_positions`, counting that of its last token, from those that nobody was
  // promised. Returns how many of the positions now have one.
  int cover(Sequence& sequence, int num_positions);
  // Adds their drafts, and prompts. A step with no runs means that nothing can run now.
  [[nodiscard]] Step end_step(std::span<Sequence* const> decoding);
  // Forgets the rejected rows of the sequence's last run.
  void settle(Sequence& sequence, int num_drafts, int num_accepted);
  // Maps the memory that the next step could need. Call it while the device is busy.
  void grow_ahead();

  // What begin_step would return if there were pages enough.
  [[nodiscard]] std::vector<Sequence*> decoding() const;
  // The rows that a step with this many decoding sequences has for drafts.
  [[nodiscard]] int num_spare_rows(int num_decoding) const;
  [[nodiscard]] int num_waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int num_cached_tokens() const;

 private:
  void add_prefills(Step& step);
  void add_run(Step& step, Sequence& sequence, int num_rows);
  [[nodiscard]] int row_limit(int num_decode_rows) const;

  [[nodiscard]] int num_unreserved_pages() const { return caches_.pages.capacity() - num_reserved_pages_; }
  void reserve_pages(Sequence& sequence, int num_pages);
  void fill_pages(Sequence& sequence, int num_pages);
  void release_pages(Sequence& sequence, int num_kept_pages);
  [[nodiscard]] bool make_room_to_grow(const Sequence& sequence);
  [[nodiscard]] bool make_room_to_admit(const Sequence& sequence);
  [[nodiscard]] Sequence* admit_next();
  [[nodiscard]] Sequence* youngest_paused() const;
  void preempt(Sequence& sequence);

  StepBudget budget_;
  Caches& caches_;
  std::map<uint64_t, Sequence*> running_;  // by id, as is waiting_
  std::map<uint64_t, Sequence*> waiting_;
  int num_reserved_pages_ = 0;
};

}  // namespace outrider::engine
