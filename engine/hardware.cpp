#include "engine/hardware.h"

#include <utility>

#include "kernels/backends.h"

namespace outrider::engine {

Hardware hardware_of(const config::EngineSettings& settings, Machine machine) {
  Hardware hardware{std::move(machine), kernels::make_cpu_backend(settings.num_threads)};
  if (const auto& gpu = hardware.machine.gpu) {
    hardware.gpu_sizer = kernels::make_cuda_sizer(*gpu);
    hardware.open_gpu = [index = gpu->index] { return kernels::make_cuda_backend(index); };
  }
  return hardware;
}

Hardware find_hardware(const config::EngineSettings& settings) {
  return hardware_of(settings, describe_machine(settings, GpuCheck::kRun));
}

}  // namespace outrider::engine
