// A GPU's memory as the driver's management library sees it, which needs no CUDA context.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "kernels/backend.h"
#include "kernels/cuda_loader/shared_library.h"

namespace outrider::kernels {

class NvmlDevice {
 public:
  // Throws BackendError if the library is absent or does not know the device.
  explicit NvmlDevice(const std::string& pci_bus_id);

  // Empty on integrated parts. It is of the whole card, even where CUDA sees a MIG slice.
  [[nodiscard]] std::optional<DeviceMemory> memory() const;
  // Empty if the driver does not list the process. In a container it goes by ids that we cannot see.
  [[nodiscard]] std::optional<size_t> process_bytes(pid_t process) const;

 private:
  SharedLibrary library_;
  void* device_ = nullptr;
};

}  // namespace outrider::kernels
