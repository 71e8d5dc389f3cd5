#include "engine/cache/item_pool.h"

#include <numeric>
#include <stdexcept>

namespace outrider::engine {

ItemPool::ItemPool(const PoolLayout& layout, Purpose purpose, Sites sites, Ledger& ledger)
    : storage_(layout, purpose, sites, ledger) {}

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

std::vector<int> ItemPool::shrink(int num_spare_items) {
  std::vector<int> new_items(num_references_.size());
  std::iota(new_items.begin(), new_items.end(), 0);
  for (int item = num_used_; item < std::ssize(num_references_); ++item) {
    if (num_references_[item] == 0) continue;
    new_items[item] = released_.top();
    released_.pop();
    num_references_[new_items[item]] = num_references_[item];
    storage_.copy(new_items[item], storage_, item);
  }
  num_references_.resize(num_used_);
  released_ = {};
  storage_.shrink(num_used_ + num_spare_items);
  return new_items;
}

void ItemPool::back(int num_items) {
  if (!storage_.back(num_items)) throw kernels::OutOfMemory("there is no memory left for a sequence's state");
}

}  // namespace outrider::engine
