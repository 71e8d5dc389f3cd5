#include "engine/memory/pool_storage.h"

#include <algorithm>

namespace outrider::engine {
namespace {

// Takes a whole step of growth if it can, and otherwise only what is needed.
bool grow(Buffer& buffer, size_t needed_bytes) {
  if (needed_bytes <= buffer.backed_bytes()) return true;
  for (const size_t num_bytes : {std::max(needed_bytes, buffer.backed_bytes() + kPoolGrowthBytes), needed_bytes}) {
    if (!buffer.can_grow_to(num_bytes)) continue;
    try {
      buffer.resize(num_bytes);
      return true;
    } catch (const kernels::OutOfMemory&) {
      continue;
    }
  }
  return false;
}

}  // namespace

PoolStorage::PoolStorage(const PoolLayout& layout, Purpose purpose, Sites sites, Ledger& ledger)
    : layout_(layout),
      sites_(sites),
      main_(sites.main, ledger, purpose, layout.num_bytes(), Buffer::Backing::kOnDemand) {
  if (layout.host_item_bytes() > 0) {
    host_.emplace(*sites.host, ledger, purpose, layout.host_bytes(), Buffer::Backing::kOnDemand);
  }
}

kernels::PoolView PoolStorage::view(int layer) const {
  if (host_ && layer < layout_.num_host_layers) {
    return {host_->data() + layer * layout_.host_layer_bytes, layout_.host_item_bytes()};
  }
  return {main_.data() + layout_.layer_offset(layer), layout_.item_bytes()};
}

int PoolStorage::num_backed() const {
  size_t num_items = layout_.num_items;
  if (layout_.item_bytes() > 0) num_items = std::min(num_items, main_.backed_bytes() / layout_.item_bytes());
  if (host_) num_items = std::min(num_items, host_->backed_bytes() / layout_.host_item_bytes());
  return static_cast<int>(num_items);
}

bool PoolStorage::back(int num_items) {
  return grow(main_, num_items * layout_.item_bytes()) &&
         (!host_ || grow(*host_, num_items * layout_.host_item_bytes()));
}

void PoolStorage::fill() {
  main_.resize(layout_.num_bytes());
  main_.commit();
  if (!host_) return;
  host_->resize(layout_.host_bytes());
  host_->commit();
}

void PoolStorage::shrink(int num_items) {
  main_.resize(std::min(main_.backed_bytes(), num_items * layout_.item_bytes()));
  if (host_) host_->resize(std::min(host_->backed_bytes(), num_items * layout_.host_item_bytes()));
}

void PoolStorage::copy(int item, const PoolStorage& source, int source_item) {
  const auto copy_part = [&](kernels::Backend& backend, const Buffer& to, const Buffer& from, size_t item_bytes) {
    if (item_bytes > 0) backend.copy(to.data() + item * item_bytes, from.data() + source_item * item_bytes, item_bytes);
  };
  copy_part(sites_.main, main_, source.main_, layout_.item_bytes());
  if (host_ && source.host_) copy_part(*sites_.host, *host_, *source.host_, layout_.host_item_bytes());
}

}  // namespace outrider::engine
