// Which bytes of a recurrent state must be kept for its sequence to go on elsewhere.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/ops.h"

namespace outrider::kernels {

// Files hold KV pages, rings and recurrent state as a backend lays them out. Raise this with any change to what those
// bytes mean, on any backend or in any model's pass. Older files are then computed again from their tokens.
inline constexpr int kStateLayoutVersion = 1;

struct StateRange {
  size_t offset = 0;
  size_t num_bytes = 0;
};

// A Backend may be this as well. The states of one that is not can be kept only whole, for the same max_drafts.
class LastingState {
 public:
  virtual ~LastingState() = default;

  // All of a state but its log of drafts. Laid end to end, they are the same bytes whatever shape.max_drafts is.
  [[nodiscard]] virtual std::vector<StateRange> lasting_ranges(const DeltaNetShape& shape) const = 0;
};

}  // namespace outrider::kernels
