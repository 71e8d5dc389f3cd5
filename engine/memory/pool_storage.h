// The memory under a pool of numbered items, on each site that has a part of them.
#pragma once

#include <cstddef>
#include <optional>

#include "engine/memory/buffer.h"
#include "engine/memory/plan.h"
#include "engine/memory/sites.h"

namespace outrider::engine {

// Mapping memory takes about a millisecond however little is mapped.
inline constexpr size_t kPoolGrowthBytes = size_t{64} << 20U;

// Addresses are fixed, and the first items are backed by memory.
class PoolStorage {
 public:
  PoolStorage(const PoolLayout& layout, Purpose purpose, Sites sites, Ledger& ledger);

  [[nodiscard]] const PoolLayout& layout() const { return layout_; }
  // For the backend that runs this layer.
  [[nodiscard]] kernels::PoolView view(int layer) const;
  // False where items hold nothing, as the slots of a model without recurrent state or rings do.
  [[nodiscard]] bool has_contents() const { return layout_.item_bytes() + layout_.host_item_bytes() > 0; }
  [[nodiscard]] int num_backed() const;

  // Backs at least the first `num_items`. False if the system has no memory for them now.
  [[nodiscard]] bool back(int num_items);
  // Backs and commits every item. Throws kernels::OutOfMemory.
  void fill();
  // Gives what lies past the first `num_items` back to the system, after waiting for queued steps.
  void shrink(int num_items);
  // Queued between steps. The source's items are laid out alike, and both items are backed.
  void copy(int item, const PoolStorage& source, int source_item);

 private:
  PoolLayout layout_;
  Sites sites_;
  Buffer main_;
  std::optional<Buffer> host_;
};

}  // namespace outrider::engine
