#include "kernels/cuda/runtime.h"

#include <string>

#include "kernels/backend.h"

namespace outrider::kernels::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // an error that is not sticky must not be blamed on the next call too
  const std::string message = std::string("CUDA failed at ") + action + ": " + cudaGetErrorString(status) + " (error " +
                              std::to_string(status) + ")";
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw BackendError(message);
}

// The runtime's error numbers are the driver's.
void check(CUresult status, const char* action) { check(static_cast<cudaError_t>(status), action); }

void* find_driver_function(const char* name) {
  constexpr unsigned kOldestDriverVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kOldestDriverVersion, cudaEnableDefault), name);
  if (function == nullptr) throw BackendError(std::string("the NVIDIA driver is too old: it lacks ") + name);
  return function;
}

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return OwnedStream(stream);
}

OwnedEvent make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return OwnedEvent(event);
}

PinnedBytes make_pinned(size_t num_bytes) {
  void* bytes = nullptr;
  check(cudaHostAlloc(&bytes, num_bytes, cudaHostAllocMapped), "allocating page-locked host memory");
  return PinnedBytes(static_cast<std::byte*>(bytes));
}

}  // namespace outrider::kernels::cuda
