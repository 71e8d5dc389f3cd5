// Hands out the pools' state. It promises only what memory already backs, and lends the rest to the prefix cache.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/prefix_cache.h"
#include "engine/scheduler/sequence.h"

namespace outrider::engine {

// The items that hold one sequence's state, in the order of its tokens.
struct StateItems {
  std::vector<int32_t> pages;
  std::vector<int> snapshots;
};

// A page is free, idle (only the cache has it) or held by sequences. Idle pages count as room, and are evicted one by
// one as promised pages are taken.
class Governor {
 public:
  explicit Governor(Caches& caches);

  // Whether this many more can be promised. They back the memory if so.
  [[nodiscard]] bool has_room_for_pages(int num_pages);
  [[nodiscard]] bool has_free_slot();
  // Whether the system has denied memory to one of those two since `forget_denial`.
  [[nodiscard]] bool was_denied() const { return was_denied_; }
  void forget_denial() { was_denied_ = false; }
  // After a denial, gives the snapshots' memory back to the system. Returns whether that changed anything.
  [[nodiscard]] bool yield_snapshots();

  [[nodiscard]] bool uses_cache(const Sequence& sequence) const { return is_caching_ && sequence.cache_key; }
  [[nodiscard]] PrefixMatch find_prefix(const Sequence& sequence) const;
  // What admitting the sequence would add to the pages that are held or promised.
  [[nodiscard]] int num_pages_to_admit(const Sequence& sequence, const PrefixMatch& match) const;
  // There is room. It gets a slot, the match, and a promise of pages for all its known tokens.
  void admit(Sequence& sequence, const PrefixMatch& match);
  // Takes everything back, and leaves what it has computed in the cache.
  void dismiss(Sequence& sequence);
  // Once the step with a chunk of its prompt is queued: lets others reuse the prompt so far.
  void offer_prompt(Sequence& sequence);
  // Where another prompt is known to part from this one's. It is ignored if the state is past it.
  void add_branch_point(Sequence& sequence, int position) const;

  // Each sets a total. Reserving more needs room, and filling needs a reservation.
  void reserve_pages(Sequence& sequence, int num_pages);
  void fill_pages(Sequence& sequence, int num_pages);
  void release_pages(Sequence& sequence, int num_kept_pages);
  // Maps memory for that many pages more, if there is any.
  void grow_ahead(int num_pages);

  // An import fills items with state from elsewhere, over several steps, and then gives them to the cache. There is one
  // at a time. It gets its pages or does not begin, but it may get fewer snapshots than it asks for.
  [[nodiscard]] bool begin_import(int num_pages, int num_snapshots);
  // Null once it has been abandoned, which happens whenever a sequence needs its room.
  [[nodiscard]] const StateItems* imported() const { return imported_ ? &*imported_ : nullptr; }
  // `snapshot_positions` has one for each of its snapshots.
  void finish_import(const Prefix& prefix, std::span<const int> snapshot_positions);
  // Returns whether there was one.
  bool abandon_import();

  [[nodiscard]] PrefixCache& cache() { return cache_; }
  // Turning it off empties the cache.
  void set_caching(bool is_on);
  // Moves the state of `sequences`, which are all that have any, to the start of the pools, and frees the memory of the
  // rest. Caching is off, and no step is queued.
  void shrink_pools(std::span<Sequence* const> sequences);

  [[nodiscard]] int num_held_pages() const { return num_held_pages_; }
  [[nodiscard]] int num_idle_pages() const { return caches_.pages.num_used() - num_held_pages_; }
  [[nodiscard]] int num_unpromised_pages() const { return caches_.pages.capacity() - num_committed_pages(); }
  [[nodiscard]] uint64_t num_evictions() const { return cache_.num_evictions(); }

 private:
  [[nodiscard]] int num_committed_pages() const { return num_held_pages_ + num_promised_pages_; }
  [[nodiscard]] bool can_hold(ItemPool& pool, int num_items);
  [[nodiscard]] bool has_free_page() { return caches_.pages.can_hold(caches_.pages.num_used() + 1); }
  void evict_page();
  [[nodiscard]] int32_t take_page();
  void hold(int32_t page);
  void let_go(int32_t page);
  [[nodiscard]] int32_t make_private(int32_t page);
  void offer(const Sequence& sequence, int num_tokens, bool with_snapshot);

  Caches& caches_;
  PrefixCache cache_;
  bool is_caching_ = false;
  bool was_denied_ = false;
  std::vector<int> num_holders_;  // for each page, the sequences that have it
  std::optional<StateItems> imported_;
  int num_held_pages_ = 0;
  int num_promised_pages_ = 0;  // reserved and not yet taken
};

}  // namespace outrider::engine
