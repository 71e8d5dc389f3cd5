// Loads a CUDA module at run time, so that the program starts on a machine without it or without a driver.
#include "kernels/backends.h"
#include "kernels/cuda_loader/faults.h"
#include "kernels/cuda_loader/module.h"
#include "kernels/cuda_loader/probe.h"
#include "kernels/cuda_loader/shared_library.h"

namespace outrider::kernels {
namespace {

std::filesystem::path module_that_runs(int device_index) {
  const std::optional<PassedProbe> passed = passed_probe(device_index);
  if (passed && passed->ran_kernel) return passed->module;
  const GpuProbe probe = probe_gpu({.gpu_index = device_index});
  if (probe.fault) throw BackendError(explain_fault(probe));
  return probe.module;
}

// A GPU that is not here can be sized even by a module that has no code for it.
std::filesystem::path module_that_sizes(const GpuFacts& gpu) {
  const std::optional<PassedProbe> passed = passed_probe(gpu.index);
  if (passed && passed->gpu_name == gpu.name) return passed->module;
  std::vector<CudaModule> modules;
  std::filesystem::path loadable;
  for (const std::filesystem::path& path : find_modules()) {
    const CudaModule& module = modules.emplace_back(read_module(path));
    if (code_for(module, gpu.capability) != GpuCode::kNone) return path;
    if (module.load_error.empty() && loadable.empty()) loadable = path;
  }
  if (!loadable.empty()) return loadable;
  const GpuFault fault = no_module_fault(modules);
  const std::string detail = modules.empty() ? "" : " (" + modules.front().load_error + ")";
  throw BackendError(fault.cause + detail + "; " + fault.remedy);
}

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int device_index) {
  std::unique_ptr<Backend> backend;
  const SharedLibrary module = open_module(module_that_runs(device_index));
  module.function<decltype(outrider_make_cuda_backend)>("outrider_make_cuda_backend")(device_index, backend);
  return backend;
}

std::unique_ptr<Sizer> make_cuda_sizer(const GpuFacts& gpu) {
  std::unique_ptr<Sizer> sizer;
  const SharedLibrary module = open_module(module_that_sizes(gpu));
  module.function<decltype(outrider_make_cuda_sizer)>("outrider_make_cuda_sizer")(gpu, sizer);
  return sizer;
}

}  // namespace outrider::kernels
