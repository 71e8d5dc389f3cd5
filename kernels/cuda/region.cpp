#include "kernels/cuda/region.h"

#include <algorithm>
#include <vector>

namespace outrider::kernels::cuda {
namespace {

// Memory is given back a whole mapping at a time, and each mapping costs a call into the kernel.
constexpr size_t kMaxMappingBytes = size_t{256} << 20U;

struct VirtualMemoryApi {
  decltype(&cuMemAddressReserve) reserve = OUTRIDER_DRIVER_FUNCTION(cuMemAddressReserve);
  decltype(&cuMemAddressFree) free = OUTRIDER_DRIVER_FUNCTION(cuMemAddressFree);
  decltype(&cuMemCreate) create = OUTRIDER_DRIVER_FUNCTION(cuMemCreate);
  decltype(&cuMemRelease) release = OUTRIDER_DRIVER_FUNCTION(cuMemRelease);
  decltype(&cuMemMap) map = OUTRIDER_DRIVER_FUNCTION(cuMemMap);
  decltype(&cuMemUnmap) unmap = OUTRIDER_DRIVER_FUNCTION(cuMemUnmap);
  decltype(&cuMemSetAccess) set_access = OUTRIDER_DRIVER_FUNCTION(cuMemSetAccess);
};

class DeviceRegion final : public Region {
 public:
  DeviceRegion(int device_index, size_t max_bytes, Queue& queue)
      : queue_(queue),
        device_index_(device_index),
        max_bytes_(round_up(std::max<size_t>(max_bytes, 1), kRegionGranuleBytes)) {
    check(cudaSetDevice(device_index_), "choosing the device");
    check(api_.reserve(&base_, max_bytes_, kRegionGranuleBytes, 0, 0), "reserving device addresses");
  }

  ~DeviceRegion() override {
    cudaStreamSynchronize(queue_.stream());
    unmap_from(0);
    api_.free(base_, max_bytes_);
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver gives addresses as integers
  [[nodiscard]] std::byte* data() const override { return reinterpret_cast<std::byte*>(base_); }

  size_t resize(size_t num_bytes) override {
    num_bytes = round_up(num_bytes, kRegionGranuleBytes);
    if (num_bytes > max_bytes_) throw BackendError("a region cannot grow past the addresses reserved for it");
    check(cudaSetDevice(device_index_), "choosing the device");
    if (num_bytes < size_bytes_) {
      queue_.synchronize();
      unmap_from(num_bytes);
    } else if (num_bytes > size_bytes_) {
      map_up_to(num_bytes);
      queue_.fence();
      check(cudaMemsetAsync(data() + size_bytes_, 0, num_bytes - size_bytes_, queue_.stream()), "zeroing memory");
    }
    size_bytes_ = num_bytes;
    return mapped_bytes_;
  }

 private:
  void map_up_to(size_t num_bytes) {
    const size_t old_bytes = mapped_bytes_;
    try {
      while (mapped_bytes_ < num_bytes) map_next(std::min(num_bytes - mapped_bytes_, kMaxMappingBytes));
    } catch (const BackendError&) {
      unmap_from(old_bytes);
      throw;
    }
  }

  void map_next(size_t num_bytes) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device_index_};
    CUmemGenericAllocationHandle handle = 0;
    check(api_.create(&handle, num_bytes, &properties, 0), "allocating device memory");
    const CUresult mapped = api_.map(base_ + mapped_bytes_, num_bytes, 0, handle, 0);
    api_.release(handle);  // the mapping keeps the memory
    check(mapped, "mapping device memory");
    mapping_starts_.push_back(mapped_bytes_);
    mapped_bytes_ += num_bytes;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(api_.set_access(base_ + mapping_starts_.back(), num_bytes, &access, 1), "mapping device memory");
  }

  // Drops the mappings that start at or after `offset`.
  void unmap_from(size_t offset) {
    while (!mapping_starts_.empty() && mapping_starts_.back() >= offset) {
      api_.unmap(base_ + mapping_starts_.back(), mapped_bytes_ - mapping_starts_.back());
      mapped_bytes_ = mapping_starts_.back();
      mapping_starts_.pop_back();
    }
  }

  VirtualMemoryApi api_;
  Queue& queue_;
  int device_index_;
  size_t max_bytes_;
  CUdeviceptr base_ = 0;
  size_t size_bytes_ = 0;
  size_t mapped_bytes_ = 0;
  std::vector<size_t> mapping_starts_;
};

}  // namespace

std::unique_ptr<Region> make_region(int device_index, size_t max_bytes, Queue& queue) {
  return std::make_unique<DeviceRegion>(device_index, max_bytes, queue);
}

}  // namespace outrider::kernels::cuda
