#include "kernels/cuda/device/instructions.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

constexpr int kCopyThreads = 256;

struct CopyParams {
  uint4* destination;
  const uint4* source;
  unsigned num_vectors;
};

__global__ void copy_kernel(const CopyParams p, uint64_t* stamp) {
  const unsigned i = blockIdx.x * kCopyThreads + threadIdx.x;
  const uint4 vector = i < p.num_vectors ? p.source[i] : uint4{};  // no kernel writes the source
  wait_for_inputs(stamp);
  if (i < p.num_vectors) p.destination[i] = vector;
}

}  // namespace

void launch_copy(Queue& queue, void* destination, const void* source, size_t num_bytes) {
  const auto num_vectors = static_cast<unsigned>(ceil_div(num_bytes, sizeof(uint4)));
  queue.launch("copy plan", copy_kernel, {ceil_div(num_vectors, kCopyThreads), kCopyThreads},
               CopyParams{static_cast<uint4*>(destination), static_cast<const uint4*>(source), num_vectors});
}

}  // namespace outrider::kernels::cuda
