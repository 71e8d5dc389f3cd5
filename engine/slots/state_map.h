// Where each byte of a file's state lies in the pools.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "engine/scheduler/governor.h"
#include "engine/slots/slot_file.h"
#include "engine/slots/storage.h"
#include "kernels/lasting_state.h"

namespace outrider::engine {

// The pools as they are loaded. All of it outlives the map.
struct StatePools {
  Caches& caches;
  Sites sites;
  std::optional<kernels::DeltaNetShape> delta_net;  // with the plan's max_drafts
};

class StateMap {
  struct Place;

 public:
  // Bytes that are adjacent both in the file and in a pool.
  struct Stretch {
    const Place* place = nullptr;  // null for a part that this server has no use for
    bool is_snapshot = false;
    int index = 0;  // among the file's pages or snapshots
    kernels::StateRange range;
  };
  struct Batch {
    std::vector<Stretch> stretches;
    size_t num_bytes = 0;
  };

  StateMap(const StatePools& pools, const ModelIdentity& identity);

  // Fills in the parts of a file that this server writes.
  void describe(SlotHeader& header) const;
  // Whether the file has state, with every part that this server needs.
  [[nodiscard]] bool can_use(const SlotHeader& header) const;
  // Cuts the file's state into batches of up to kSlotBatchBytes, in order, until `move` returns false. Returns whether
  // it never did.
  [[nodiscard]] bool for_each_batch(const SlotHeader& header, const std::function<bool(const Batch&)>& move) const;

  // These two are for the engine's thread. A snapshot whose item is negative is passed over.
  static void download(const Batch& batch, const StateItems& items, std::span<std::byte> bytes);
  static void upload(const Batch& batch, const StateItems& items, std::span<const std::byte> bytes);

 private:
  // One layer of a pool.
  struct Place {
    StatePart part;
    kernels::Backend* backend = nullptr;
    kernels::PoolView view;
    std::vector<kernels::StateRange> ranges;  // within the layer's share of an item
  };

  [[nodiscard]] static std::vector<Place> list_places(const PoolStorage& pool, Sites sites,
                                                      const std::optional<kernels::DeltaNetShape>& delta_net,
                                                      const ModelIdentity& identity);
  // One item's, with an index of 0.
  [[nodiscard]] std::vector<Stretch> list_stretches(std::span<const StatePart> parts, bool is_snapshot) const;
  // Null if it is passed over.
  [[nodiscard]] static std::byte* address_of(const Stretch& stretch, const StateItems& items);

  std::vector<Place> page_places_;
  std::vector<Place> snapshot_places_;
};

}  // namespace outrider::engine
