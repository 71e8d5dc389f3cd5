#include "kernels/cuda/graph_cache.h"

#include <algorithm>

namespace outrider::kernels::cuda {
namespace {

constexpr size_t kMaxKernels = 24576;
constexpr size_t kKernelsPerGraph = 16;  // what an empty graph costs, in kernels
constexpr DriverBytes kBytesPerKernel{.device = 4096, .host = 4096};

}  // namespace

DriverBytes GraphCache::max_bytes() {
  return {kMaxKernels * kBytesPerKernel.device, kMaxKernels * kBytesPerKernel.host};
}

void GraphCache::run(Queue& queue, const Key& key, const std::function<void()>& ops) {
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    const size_t num_earlier_launches = queue.num_launches();
    Entry entry{queue.record(ops)};
    entry.weight = kKernelsPerGraph + queue.num_launches() - num_earlier_launches;
    // The driver keeps a graph that is still running until it has ended.
    while (!entries_.empty() && total_weight_ + entry.weight > kMaxKernels) {
      const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& e) { return e.second.last_use; });
      total_weight_ -= oldest->second.weight;
      entries_.erase(oldest);
    }
    total_weight_ += entry.weight;
    found = entries_.emplace(key, std::move(entry)).first;
  }
  found->second.last_use = ++num_uses_;
  queue.run(found->second.graph);
}

void GraphCache::clear() {
  entries_.clear();
  total_weight_ = 0;
}

}  // namespace outrider::kernels::cuda
