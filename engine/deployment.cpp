#include "engine/deployment.h"

#include <algorithm>
#include <utility>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

// What the kernels add to a new context when they are first used.
constexpr size_t kKernelCodeBytes = size_t{32} << 20U;

size_t max_scratch_bytes(const ModelFile& file) {
  size_t num_bytes = 0;
  for (const TensorInfo& tensor : file.tensors()) num_bytes = std::max(num_bytes, tensor.num_scratch_bytes);
  return num_bytes;
}

Fit accepted(Fit fit) {
  if (!fit.refusal.empty()) throw SettingsError(fit.refusal);
  return fit;
}

// What opening the GPU has cost. On an integrated part, the driver's figure moves with the page cache.
size_t measured_driver_bytes(const kernels::Backend& gpu, const kernels::GpuFacts& facts) {
  const std::optional<kernels::DeviceMemory> memory = gpu.memory();
  if (facts.is_integrated || !memory || memory->free_bytes >= facts.free_bytes) return 0;
  return facts.free_bytes - memory->free_bytes + kKernelCodeBytes;
}

}  // namespace

Fit fit_model(const ModelFile& file, const ModelDescription& model, const DraftNeeds& draft,
              const config::EngineSettings& settings, const Hardware& hardware, size_t min_driver_bytes) {
  const kernels::Sizer* gpu = hardware.gpu_sizer.get();
  try {
    const Planner planner(model, draft, settings, gpu, *hardware.cpu, max_scratch_bytes(file), min_driver_bytes);
    return fit_plan(planner, settings, hardware.machine);
  } catch (const kernels::BackendError& error) {
    const kernels::DeviceInfo device = gpu != nullptr ? gpu->info() : hardware.cpu->info();
    throw ModelError(concat("it cannot run on ", device.name, ": ", error.what()));
  }
}

Deployment deploy(const ModelFile& file, const ModelDescription& model, const DraftNeeds& draft,
                  const config::EngineSettings& settings, Hardware hardware) {
  Fit fit = accepted(fit_model(file, model, draft, settings, hardware));
  std::unique_ptr<kernels::Backend> gpu;
  if (fit.plan.uses_gpu && hardware.machine.gpu) {
    gpu = hardware.open_gpu();
    // Drivers differ, and one that takes more than was foreseen must not cause a failure later.
    const size_t driver_bytes = measured_driver_bytes(*gpu, *hardware.machine.gpu);
    if (driver_bytes > fit.plan.workspace.driver.device) {
      fit = accepted(fit_model(file, model, draft, settings, hardware, driver_bytes));
    }
  }
  Deployment deployment{std::move(hardware.machine), std::move(fit)};
  const Plan& plan = deployment.fit.plan;
  if (plan.uses_gpu) deployment.main = std::move(gpu);
  if (!plan.uses_gpu || plan.placement.is_split()) {
    (plan.uses_gpu ? deployment.host : deployment.main) = std::move(hardware.cpu);
  }
  return deployment;
}

}  // namespace outrider::engine
