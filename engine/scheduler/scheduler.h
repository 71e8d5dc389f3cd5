// The policy: who runs, who waits, and which rows make up the next step. It knows no model, thread or clock.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/scheduler/governor.h"
#include "engine/scheduler/sequence.h"
#include "engine/scheduler/step.h"

namespace outrider::engine {

struct StepBudget {
  int max_rows = 0;         // no fewer than there are slots
  int row_tile = 1;         // a full step is a multiple of this many rows, where it has that many
  int max_outputs = 0;      // rows with logits; only drafts and scoring need more than there are slots
  int max_shared_rows = 0;  // a step that streams wait for is half a full one, and no more than this unless it is 0
};

// Sequences are admitted in order of age, when a slot and pages for all their tokens can be promised. One that needs
// another page takes it from the prefix cache, or from a resting sequence, or else from the youngest, which waits to
// go on from what the cache keeps of it. The oldest sequence that is not resting therefore always advances, as long as
// the system has memory for it. Drafts get only the rows and pages that are left over.
class Scheduler {
 public:
  Scheduler(StepBudget budget, Caches& caches);

  // The sequence fits the pool alone, and stays where it is until it is removed.
  void add(Sequence& sequence);
  // Between steps.
  void remove(Sequence& sequence);

  // The sequences that will decode in the next step. At most one earlier step may have results not yet accepted, and
  // that one has no drafts.
  [[nodiscard]] std::vector<Sequence*> begin_step();
  // Gives one of them pages for up to `num_positions`, counting that of its last token, from those that nobody was
  // promised. Returns how many of the positions now have one.
  int cover(Sequence& sequence, int num_positions);
  // Adds their drafts, and prompts. A step with no runs means that nothing can run now.
  [[nodiscard]] Step end_step(std::span<Sequence* const> decoding);
  // As soon as that step is queued, since it may queue copies of the state that the step leaves.
  void note_launch(const Step& step);
  // Forgets the rejected rows of the sequence's last run.
  void settle(Sequence& sequence, int num_drafts, int num_accepted);
  // Maps the memory that the next step could need. Call it while the device is busy.
  void grow_ahead();

  // While memory is short nothing is cached, and no sequence starts.
  void set_memory_shortage(bool is_short);
  [[nodiscard]] int64_t num_waiting_tokens() const;
  [[nodiscard]] bool has_memory_to_give_back() const { return has_memory_to_give_back_; }
  // No step may be queued.
  void give_memory_back();
  // Empties the cache, after which removing a sequence asks nothing of the device.
  void stop_caching() { governor_.set_caching(false); }
  // Whether the last step went without something for want of memory, which may come back without notice.
  [[nodiscard]] bool was_denied_memory() const { return governor_.was_denied(); }

  // For the cache and for imports, between steps.
  [[nodiscard]] Governor& governor() { return governor_; }

  // What begin_step would return if there were pages enough.
  [[nodiscard]] std::vector<Sequence*> decoding() const;
  // The rows that a step with this many decoding sequences has for drafts.
  [[nodiscard]] int num_spare_rows(int num_decoding) const;
  // Fills in the queue, the state in use, and what the cache and the governor have done.
  void report(EngineStats& stats) const;

 private:
  void add_prefills(Step& step);
  void add_chunk(Step& step, Sequence& sequence, int max_rows);
  void add_run(Step& step, Sequence& sequence, int num_rows);
  [[nodiscard]] int row_limit(int num_decode_rows) const;

  [[nodiscard]] bool make_room_to_grow(const Sequence& sequence);
  [[nodiscard]] bool make_room_to_admit(const Sequence& sequence);
  void prepare_to_share(Sequence& sequence) const;
  [[nodiscard]] bool waits_for_shared_prefix(const Sequence& sequence) const;
  [[nodiscard]] Sequence* first_waiting() const;
  [[nodiscard]] Sequence* admit_next();
  void count_start(Sequence& sequence);
  [[nodiscard]] Sequence* youngest_resting() const;
  void preempt(Sequence& sequence);

  StepBudget budget_;
  const Caches& caches_;
  Governor governor_;
  std::map<uint64_t, Sequence*> running_;  // by id, as is waiting_
  std::map<uint64_t, Sequence*> waiting_;
  bool is_short_of_memory_ = false;
  bool has_memory_to_give_back_ = false;
  uint64_t num_cached_prompt_tokens_ = 0;
  uint64_t num_cache_lookups_ = 0;
  uint64_t num_cache_hits_ = 0;
  uint64_t num_pauses_ = 0;
};

}  // namespace outrider::engine
