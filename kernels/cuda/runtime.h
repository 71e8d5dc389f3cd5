// Owners for the CUDA runtime's objects, and its errors as exceptions.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

namespace outrider::kernels::cuda {

// Throw BackendError, naming what was being done.
void check(cudaError_t status, const char* action);
void check(CUresult status, const char* action);

// The driver's functions are looked up at run time, so that the module loads on a machine without a driver.
void* find_driver_function(const char* name);
#define OUTRIDER_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(find_driver_function(#name))

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <typename Handle, auto kDestroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using OwnedStream = Owner<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owner<cudaEvent_t, cudaEventDestroy>;
using OwnedGraph = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;
// Page-locked host memory, which kernels can read and write at the same address.
using PinnedBytes = Owner<std::byte*, cudaFreeHost>;

OwnedStream make_stream();
OwnedEvent make_event();
PinnedBytes make_pinned(size_t num_bytes);

template <typename T>
__host__ __device__ constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
__host__ __device__ constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Cuts arrays out of one buffer. With a null base it only adds up their sizes, so one function serves for both.
class Carver {
 public:
  explicit Carver(std::byte* base = nullptr) : base_(base) {}

  template <typename T>
  T* take(size_t count) {
    T* array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_bytes_);
    used_bytes_ += round_up(count * sizeof(T), 256);
    return array;
  }

  [[nodiscard]] size_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* base_;
  size_t used_bytes_ = 0;
};

}  // namespace outrider::kernels::cuda
