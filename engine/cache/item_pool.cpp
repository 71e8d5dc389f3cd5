#include "engine/cache/item_pool.h"

#include <algorithm>
#include <stdexcept>

namespace outrider::engine {

ItemPool::ItemPool(const PoolLayout& layout, Purpose purpose, kernels::Backend& backend, Ledger& ledger)
    : layout_(layout), buffer_(backend, ledger, purpose, layout.num_bytes(), Buffer::Backing::kOnDemand) {}

kernels::PoolView ItemPool::view(int layer) const {
  return {buffer_.data() + layout_.layer_offset(layer), layout_.item_bytes()};
}

int ItemPool::allocate() {
  if (num_free() == 0) throw std::logic_error("allocating from a full pool");
  if (released_.empty()) {
    back(num_used_ + 1);
    released_.push(num_used_);
    num_references_.push_back(0);
  }
  const int item = released_.top();
  released_.pop();
  num_references_[item] = 1;
  ++num_used_;
  return item;
}

void ItemPool::share(int item) {
  if (num_references_.at(item) == 0) throw std::logic_error("sharing a free item");
  ++num_references_[item];
}

void ItemPool::release(int item) {
  if (num_references_.at(item) == 0) throw std::logic_error("releasing a free item");
  if (--num_references_[item] > 0) return;
  released_.push(item);
  --num_used_;
}

void ItemPool::grow_ahead(int num_items) { back(std::min(num_used_ + num_items, capacity())); }

void ItemPool::back(int num_items) {
  const size_t needed_bytes = num_items * layout_.item_bytes();
  if (needed_bytes <= buffer_.backed_bytes()) return;
  buffer_.resize(std::max(needed_bytes, buffer_.backed_bytes() + kPoolGrowthBytes));
}

}  // namespace outrider::engine
