// The pools of per-sequence state: KV pages, and slots of recurrent state.
#pragma once

#include <cstddef>
#include <functional>
#include <queue>
#include <vector>

#include "engine/memory/buffer.h"
#include "engine/memory/plan.h"

namespace outrider::engine {

// Mapping memory takes about a millisecond however little is mapped.
inline constexpr size_t kPoolGrowthBytes = size_t{64} << 20U;

// Numbered items of one size. The lowest free one goes first, so that memory is needed only for a prefix of the pool.
// Items are counted references, so that sequences can share them.
class ItemPool {
 public:
  ItemPool(const PoolLayout& layout, Purpose purpose, kernels::Backend& backend, Ledger& ledger);

  [[nodiscard]] int capacity() const { return layout_.num_items; }
  [[nodiscard]] int num_used() const { return num_used_; }
  [[nodiscard]] int num_free() const { return capacity() - num_used_; }
  [[nodiscard]] kernels::PoolView view(int layer) const;

  // One must be free. It holds whatever its last user left.
  [[nodiscard]] int allocate();
  void share(int item);
  // Steps that use the item may still be queued: they run before any step that gets it next.
  void release(int item);
  // Maps memory now, so that the next `num_items` allocations need not.
  void grow_ahead(int num_items);

 private:
  void back(int num_items);

  PoolLayout layout_;
  Buffer buffer_;
  std::vector<int> num_references_;  // for each item up to the highest ever used
  std::priority_queue<int, std::vector<int>, std::greater<>> released_;
  int num_used_ = 0;
};

struct Caches {
  Caches(const PoolLayout& page_layout, const PoolLayout& slot_layout, kernels::Backend& backend, Ledger& ledger)
      : pages(page_layout, Purpose::kKvCache, backend, ledger),
        slots(slot_layout, Purpose::kRecurrentState, backend, ledger) {}

  ItemPool pages;  // kPageTokens tokens of every attention layer
  ItemPool slots;  // one for each running sequence, even where the model has no recurrent state
};

}  // namespace outrider::engine
