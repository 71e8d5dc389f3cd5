#include "kernels/cuda/graph_cache.h"

#include <algorithm>

namespace outrider::kernels::cuda {
namespace {

constexpr size_t kKernelsPerGraph = 16;                               // what an empty graph costs, in kernels
constexpr DriverBytes kBytesPerKernel{.device = 3584, .host = 6656};  // an H100's driver takes 2.7 and 6 KB

// A large model's step has some 500 kernels, and more sequences make more sizes of step.
size_t max_kernels(const StepLimits& limits) { return 8192 + size_t{768} * std::min(limits.max_runs, 32); }

}  // namespace

DriverBytes GraphCache::max_bytes(const StepLimits& limits) {
  return {max_kernels(limits) * kBytesPerKernel.device, max_kernels(limits) * kBytesPerKernel.host};
}

void GraphCache::run(Queue& queue, const Key& key, const std::function<void()>& ops) {
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    const size_t num_earlier_launches = queue.num_launches();
    Entry entry;
    try {
      entry.graph = queue.record(ops);
    } catch (const OutOfMemory&) {
      return ops();  // another process has filled the card, and launching one by one needs no memory
    }
    entry.weight = kKernelsPerGraph + queue.num_launches() - num_earlier_launches;
    // The driver keeps a graph that is still running until it has ended.
    while (!entries_.empty() && total_weight_ + entry.weight > max_weight_) {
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

void GraphCache::reset(const StepLimits& limits) {
  max_weight_ = max_kernels(limits);
  entries_.clear();
  total_weight_ = 0;
}

}  // namespace outrider::kernels::cuda
