#include "engine/memory/buffer.h"

#include <algorithm>

namespace outrider::engine {

Buffer::Buffer(kernels::Backend& backend, Ledger& ledger, Purpose purpose, size_t max_bytes, Backing backing)
    : max_bytes_(charged_bytes(max_bytes)),
      charge_(ledger, backend.info().pool, purpose, 0),
      region_(max_bytes_ > 0 ? backend.reserve(max_bytes_) : nullptr) {
  if (backing == Backing::kWhole) resize(max_bytes_);
}

bool Buffer::can_grow_to(size_t num_bytes) const {
  const size_t target_bytes = std::min(charged_bytes(num_bytes), max_bytes_);
  return target_bytes <= charge_.num_bytes() || charge_.has_room_for(target_bytes - charge_.num_bytes());
}

void Buffer::resize(size_t num_bytes) {
  const size_t target_bytes = std::min(charged_bytes(num_bytes), max_bytes_);
  if (target_bytes == size_bytes_) return;
  charge_.set(region_->resize(target_bytes));
  size_bytes_ = target_bytes;
}

}  // namespace outrider::engine
