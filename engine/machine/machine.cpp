#include "engine/machine/machine.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <thread>

#include "engine/machine/pools.h"
#include "kernels/cuda_loader/faults.h"
#include "kernels/cuda_loader/probe.h"

namespace outrider::engine {
namespace {

// Shaped like a GB10 or an H100. What CUDA keeps for itself grows with the threads that a card can hold, and few
// cards hold more than an H100.
kernels::GpuFacts assumed_gpu(const config::AssumedDevice& device, int index) {
  kernels::GpuFacts gpu{index, "assumed discrete GPU", 90, 132, 2048};
  if (device.is_unified) gpu = {index, "assumed integrated GPU", 121, 48, 1536, true};
  gpu.total_bytes = gpu.free_bytes = device.num_bytes;
  return gpu;
}

// Only a discrete card is planned into this host.
Machine assumed_machine(const config::EngineSettings& settings) {
  const config::AssumedDevice& device = settings.memory.assumed_device.value();
  Machine machine;
  if (settings.num_gpu_layers != 0) machine.gpu = assumed_gpu(device, settings.gpu_index);
  const HostMemory host = device.is_unified ? HostMemory{} : read_host_memory(settings.memory.system_root);
  machine.pools = make_pools(settings.memory, host, machine.gpu);
  if (machine.gpu && machine.pools.back().limited_by != "--memory-limit") {
    machine.pools.back().limited_by = "--assume-device";
  }
  return machine;
}

kernels::GpuProbe probe_patiently(const kernels::ProbeOptions& options, std::chrono::seconds patience) {
  constexpr std::chrono::milliseconds kPause{500};
  const auto deadline = std::chrono::steady_clock::now() + patience;
  kernels::GpuProbe probe = kernels::probe_gpu(options);
  for (bool is_first = true; probe.fault && probe.fault->may_pass; is_first = false) {
    if (std::chrono::steady_clock::now() >= deadline) break;
    if (is_first) spdlog::info("waiting up to {} s for the GPU: {}", patience.count(), probe.fault->cause);
    std::this_thread::sleep_for(kPause);
    probe = kernels::probe_gpu(options);
  }
  return probe;
}

void find_gpu(const config::EngineSettings& settings, GpuCheck check, Machine& machine) {
  const bool is_required = settings.num_gpu_layers.has_value();
  const bool runs_kernel = check == GpuCheck::kRun;
  const kernels::GpuProbe probe =
      probe_patiently({settings.gpu_index, runs_kernel, settings.memory.system_root},
                      std::chrono::seconds(is_required && runs_kernel ? settings.gpu_wait_seconds : 0));
  if (!probe.fault) {
    machine.gpu = probe.gpu;
    return;
  }
  machine.no_gpu_cause = kernels::explain_fault(probe);
  if (!is_required) return;
  throw SettingsError("-ngl asks for the GPU, but " + machine.no_gpu_cause + ". Otherwise -ngl 0 uses the CPU" +
                      (runs_kernel ? "" : ", and --assume-device plans for a GPU that is not here"));
}

}  // namespace

Machine describe_machine(const config::EngineSettings& settings, GpuCheck check) {
  if (check == GpuCheck::kAsk && settings.memory.assumed_device) return assumed_machine(settings);
  Machine machine;
  if (settings.num_gpu_layers != 0) find_gpu(settings, check, machine);
  machine.pools = make_pools(settings.memory, read_host_memory(settings.memory.system_root), machine.gpu);
  return machine;
}

}  // namespace outrider::engine
