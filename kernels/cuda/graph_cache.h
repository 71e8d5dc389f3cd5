// Recorded steps. The driver's memory for them grows with their kernels, so the least recently used make way.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>

#include "kernels/cuda/queue.h"

namespace outrider::kernels::cuda {

class GraphCache {
 public:
  using Key = std::array<int, 4>;

  // The most that a full cache makes the driver take.
  [[nodiscard]] static DriverBytes max_bytes(const StepLimits& limits);

  // Runs the key's graph, which is first recorded from `ops` if there is none.
  void run(Queue& queue, const Key& key, const std::function<void()>& ops);
  // Drops all graphs, and makes room for the steps that these limits allow.
  void reset(const StepLimits& limits);

 private:
  struct Entry {
    OwnedGraph graph;
    size_t weight = 0;  // in kernels
    size_t last_use = 0;
  };

  std::map<Key, Entry> entries_;
  size_t max_weight_ = 0;
  size_t total_weight_ = 0;
  size_t num_uses_ = 0;
};

}  // namespace outrider::kernels::cuda
