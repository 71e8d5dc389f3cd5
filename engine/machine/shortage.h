// Decides from a series of readings whether the host's memory is short.
#pragma once

#include "engine/machine/pools.h"

namespace outrider::engine {

// A full plan leaves each supply its reserve, so only others can bring one well below that.
class ShortageDetector {
 public:
  static constexpr int kCalmReadings = 8;  // in a row, to end a shortage

  ShortageDetector(config::MemorySettings settings, const Pool& pool);

  // Whether memory is short after this reading.
  bool update(const HostMemory& memory);
  // Whether taking this much more would leave every supply short of nothing. It reads nothing that `update` writes.
  [[nodiscard]] bool has_room_for(const HostMemory& memory, size_t num_bytes) const;

 private:
  [[nodiscard]] size_t reserve_of(const Supply& supply) const;
  [[nodiscard]] bool is_strained(const HostMemory& memory, size_t index) const;

  config::MemorySettings settings_;
  PoolKind kind_;
  std::vector<size_t> most_left_bytes_;  // by supply: the most that others have ever left us
  bool is_short_ = false;
  int num_calm_readings_ = 0;
};

}  // namespace outrider::engine
