#include "kernels/cuda_loader/nvml.h"

#include <array>
#include <cstdint>

namespace outrider::kernels {
namespace {

// nvmlMemory_t
struct NvmlMemory {
  uint64_t total_bytes;
  uint64_t free_bytes;
  uint64_t used_bytes;
};

// nvmlProcessInfo_v2_t
struct NvmlProcess {
  uint32_t id;
  uint64_t used_bytes;  // all ones if it is not known
  uint32_t gpu_instance;
  uint32_t compute_instance;
};

void check_nvml(int status, const std::string& action) {
  if (status != 0) throw BackendError("NVML failed at " + action + " with error " + std::to_string(status));
}

}  // namespace

NvmlDevice::NvmlDevice(const std::string& pci_bus_id) : library_("libnvidia-ml.so.1") {
  check_nvml(library_.function<int()>("nvmlInit_v2")(), "starting");
  const auto find = library_.function<int(const char*, void**)>("nvmlDeviceGetHandleByPciBusId_v2");
  if (find(pci_bus_id.c_str(), &device_) == 0) return;

  // A sandbox may show the two libraries different buses. With one card there is no doubt which is meant.
  unsigned num_devices = 0;
  check_nvml(library_.function<int(unsigned*)>("nvmlDeviceGetCount_v2")(&num_devices), "counting the devices");
  if (num_devices != 1) throw BackendError("NVML knows no device at " + pci_bus_id);
  check_nvml(library_.function<int(unsigned, void**)>("nvmlDeviceGetHandleByIndex_v2")(0, &device_),
             "opening the device");
}

std::optional<DeviceMemory> NvmlDevice::memory() const {
  NvmlMemory memory{};
  if (library_.function<int(void*, NvmlMemory*)>("nvmlDeviceGetMemoryInfo")(device_, &memory) != 0) return std::nullopt;
  return DeviceMemory{memory.total_bytes, memory.free_bytes};
}

std::optional<size_t> NvmlDevice::process_bytes(pid_t process) const {
  std::array<NvmlProcess, 256> processes{};
  unsigned count = processes.size();
  const auto list = library_.function<int(void*, unsigned*, NvmlProcess*)>("nvmlDeviceGetComputeRunningProcesses_v2");
  if (list(device_, &count, processes.data()) != 0) return std::nullopt;
  for (const NvmlProcess& listed : std::span(processes).first(count)) {
    if (listed.id == static_cast<uint32_t>(process) && listed.used_bytes != UINT64_MAX) return listed.used_bytes;
  }
  return std::nullopt;
}

}  // namespace outrider::kernels
