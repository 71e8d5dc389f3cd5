// Device memory at a fixed address, backed on demand.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

namespace outrider::kernels::cuda {

// New memory is zeroed on `queue`, which must outlive the region.
std::unique_ptr<Region> make_region(int device_index, size_t max_bytes, Queue& queue);

}  // namespace outrider::kernels::cuda
