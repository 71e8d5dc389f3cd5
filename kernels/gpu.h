// The machine's NVIDIA GPUs, as the driver describes them.
#pragma once

#include <cstddef>
#include <string>

namespace outrider::kernels {

// What is known of a GPU before it has a context.
struct GpuFacts {
  int index = 0;
  std::string name;
  int capability = 0;  // 10 * major + minor
  int num_multiprocessors = 0;
  int threads_per_multiprocessor = 0;
  bool is_integrated = false;  // it has no memory of its own
  size_t total_bytes = 0;
  size_t free_bytes = 0;  // with nothing of ours on it yet; it means nothing on an integrated part
};

}  // namespace outrider::kernels
