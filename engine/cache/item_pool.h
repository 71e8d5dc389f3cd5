// The pools of per-sequence state: KV pages, and slots of recurrent state or of windowed layers' rings.
#pragma once

#include <cstddef>
#include <functional>
#include <queue>
#include <vector>

#include "engine/memory/pool_storage.h"

namespace outrider::engine {

// Numbered items of one size. The lowest free one goes first, so that memory is needed only for a prefix of the pool.
// Items are counted references, so that sequences can share them.
class ItemPool {
 public:
  ItemPool(const PoolLayout& layout, Purpose purpose, Sites sites, Ledger& ledger);

  [[nodiscard]] int capacity() const { return storage_.layout().num_items; }
  [[nodiscard]] int num_used() const { return num_used_; }
  [[nodiscard]] int num_free() const { return capacity() - num_used_; }
  [[nodiscard]] bool is_shared(int item) const { return num_references_.at(item) > 1; }
  [[nodiscard]] kernels::PoolView view(int layer) const { return storage_.view(layer); }
  [[nodiscard]] PoolStorage& storage() { return storage_; }

  // Whether that many can be in use at once. It maps their memory, which the system may deny.
  [[nodiscard]] bool can_hold(int num_items) { return num_items <= capacity() && storage_.back(num_items); }
  // One must be free. It holds whatever its last user left. Throws kernels::OutOfMemory.
  [[nodiscard]] int allocate();
  void share(int item);
  // Steps that use the item may still be queued: they run before any step that gets it next.
  void release(int item);
  // Moves the items in use to the lowest numbers, and keeps memory only for them and `num_spare_items` more. Returns
  // the new number of each by its old one.
  std::vector<int> shrink(int num_spare_items);

 private:
  void back(int num_items);

  PoolStorage storage_;
  std::vector<int> num_references_;  // for each item up to the highest ever used
  std::priority_queue<int, std::vector<int>, std::greater<>> released_;
  int num_used_ = 0;
};

struct Caches {
  Caches(const PoolLayout& page_layout, const PoolLayout& slot_layout, const PoolLayout& snapshot_layout, Sites sites,
         Ledger& ledger)
      : pages(page_layout, Purpose::kKvCache, sites, ledger),
        slots(slot_layout, purpose_of_slots(slot_layout), sites, ledger),
        snapshots(snapshot_layout, Purpose::kSnapshots, sites, ledger) {}

  ItemPool pages;      // kPageTokens tokens of every attention layer without a window
  ItemPool slots;      // one for each running sequence, even where they hold nothing
  ItemPool snapshots;  // copies of slots, from which a cached prefix goes on
};

}  // namespace outrider::engine
