// Device memory, always charged to a ledger. Nothing else in the engine reserves a Region.
#pragma once

#include <cstddef>
#include <memory>

#include "engine/memory/ledger.h"
#include "kernels/backend.h"

namespace outrider::engine {

constexpr size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

// What a buffer of this size really takes.
constexpr size_t charged_bytes(size_t num_bytes) { return round_up(num_bytes, kernels::kRegionGranuleBytes); }

// Zeroed memory at a fixed address. The backend and the ledger must outlive it.
class Buffer {
 public:
  enum class Backing { kWhole, kOnDemand };

  Buffer(kernels::Backend& backend, Ledger& ledger, Purpose purpose, size_t max_bytes,
         Backing backing = Backing::kWhole);

  // Null if it can hold nothing.
  [[nodiscard]] std::byte* data() const { return region_ ? region_->data() : nullptr; }
  [[nodiscard]] size_t backed_bytes() const { return size_bytes_; }
  // As in Ledger.
  [[nodiscard]] bool can_grow_to(size_t num_bytes) const;
  // Backs the first `num_bytes`, or all if there are fewer, and gives back the rest. Throws kernels::OutOfMemory.
  void resize(size_t num_bytes);
  // As in kernels::Region.
  void commit() const {
    if (region_) region_->commit();
  }

 private:
  size_t max_bytes_;
  size_t size_bytes_ = 0;
  Charge charge_;  // for what the region holds, which may be more after shrinking
  std::unique_ptr<kernels::Region> region_;
};

}  // namespace outrider::engine
