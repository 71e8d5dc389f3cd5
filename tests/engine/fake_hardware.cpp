#include "tests/engine/fake_hardware.h"

#include "kernels/backends.h"
#include "tests/engine/fake_gpu.h"

namespace outrider::testing {

engine::Hardware FakeMachine::operator()(const config::EngineSettings& settings) const {
  engine::Hardware hardware{.cpu = kernels::make_reference_backend()};
  engine::Machine& machine = hardware.machine;
  const bool uses_gpu = has_gpu && settings.num_gpu_layers != 0;
  machine.pools.push_back({uses_gpu && is_unified ? "unified" : "host", host_bytes, 0, host_bytes, "MemAvailable"});
  if (!uses_gpu) return hardware;

  if (!is_unified) machine.pools.push_back({"cuda:0", gpu_bytes, 0, gpu_bytes, "the GPU's free memory"});
  machine.gpu = {.name = "fake", .is_integrated = is_unified, .total_bytes = gpu_bytes, .free_bytes = gpu_bytes};
  hardware.gpu_sizer = std::make_unique<FakeGpu>();
  hardware.open_gpu = [*this]() -> std::unique_ptr<kernels::Backend> {
    if (open_gpu) return open_gpu();
    auto gpu = std::make_unique<FakeGpu>(is_asynchronous);
    gpu->free_bytes = gpu_bytes;
    return gpu;
  };
  return hardware;
}

}  // namespace outrider::testing
