#include "engine/machine/shortage.h"

#include <algorithm>
#include <utility>

namespace outrider::engine {
namespace {

struct StrainLimits {
  double share_of_reserve;  // that must be available
  double stall_percent;     // that is too much while memory is scarce
};

constexpr StrainLimits kToBegin{0.5, 10};
// Less than the whole reserve, which is all that comes back if our own plan is full.
constexpr StrainLimits kToEnd{0.75, 5};

}  // namespace

ShortageDetector::ShortageDetector(config::MemorySettings settings, const Pool& pool)
    : settings_(std::move(settings)), kind_(pool.name == "unified" ? PoolKind::kUnified : PoolKind::kHost) {}

// Where running out can hang the host, --fit-target 0 must not turn the watch off.
size_t ShortageDetector::reserve_of(const Supply& supply) const {
  constexpr size_t kMinUnifiedBytes = size_t{256} << 20U;
  return std::max(reserve_for(settings_, kind_, supply.total_bytes),
                  kind_ == PoolKind::kUnified ? kMinUnifiedBytes : 0);
}

bool ShortageDetector::has_room_for(const HostMemory& memory, size_t num_bytes) const {
  return std::ranges::all_of(memory.supplies, [&](const Supply& supply) {
    const double kept_bytes = kToBegin.share_of_reserve * static_cast<double>(reserve_of(supply));
    return supply.available_bytes >= num_bytes + static_cast<size_t>(kept_bytes);
  });
}

bool ShortageDetector::is_strained(const HostMemory& memory, size_t index) const {
  const StrainLimits& limits = is_short_ ? kToEnd : kToBegin;
  const Supply& supply = memory.supplies[index];
  const size_t reserve_bytes = reserve_of(supply);
  if (static_cast<double>(supply.available_bytes) < limits.share_of_reserve * static_cast<double>(reserve_bytes)) {
    return true;
  }
  // Stalls alone prove nothing: a neighbour may thrash within its own limit, and our growth makes the kernel reclaim.
  const bool is_scarce = supply.available_bytes < std::max(2 * reserve_bytes, supply.total_bytes / 10);
  // In a unified pool our GPU memory is not among own_bytes, so only a bite out of the reserve is surely another's.
  const bool others_grew = kind_ == PoolKind::kUnified ? supply.available_bytes + reserve_bytes / 4 < reserve_bytes
                                                       : supply.available_bytes + memory.own_bytes + reserve_bytes / 4 <
                                                             most_left_bytes_[index];
  return memory.stall_percent >= limits.stall_percent && is_scarce && others_grew;
}

bool ShortageDetector::update(const HostMemory& memory) {
  // A limit can be set or lifted while we run.
  if (most_left_bytes_.size() != memory.supplies.size()) most_left_bytes_.assign(memory.supplies.size(), 0);
  bool is_calm = true;
  for (size_t i = 0; i < memory.supplies.size(); ++i) {
    most_left_bytes_[i] = std::max(most_left_bytes_[i], memory.supplies[i].available_bytes + memory.own_bytes);
    if (is_strained(memory, i)) is_calm = false;
  }
  num_calm_readings_ = is_calm ? std::min(num_calm_readings_ + 1, kCalmReadings) : 0;
  is_short_ = !is_calm || (is_short_ && num_calm_readings_ < kCalmReadings);
  return is_short_;
}

}  // namespace outrider::engine
