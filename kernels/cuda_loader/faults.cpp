#include "kernels/cuda_loader/faults.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>

namespace outrider::kernels {
namespace {

constexpr int kNoDeviceError = 100;
constexpr const char* kCheckTheDriver =
    "check that nvidia-smi works and look for Xid lines in the kernel's log; reloading the driver or a reboot may help";
constexpr const char* kCheckTheDevices =
    "check that the nvidia and nvidia_uvm kernel modules are loaded, and that this user, unit or container may open "
    "/dev/nvidia*";
constexpr const char* kBuildForTheCard =
    "build Outrider on this machine, or install a release that has code for this card";

struct KnownError {
  int number;
  const char* meaning;
  const char* remedy;
  bool may_pass;
};

// The driver and the runtime number their errors alike.
constexpr auto kKnownErrors = std::to_array<KnownError>({
    {2, "the GPU's memory is full", "stop the processes that hold it, which nvidia-smi lists", true},
    {3, "the driver is not ready", kCheckTheDevices, true},
    {34, "libcuda.so.1 is the CUDA Toolkit's stub, not a driver",
     "take the Toolkit's stubs folder out of LD_LIBRARY_PATH, and install the NVIDIA driver", false},
    {35, "the driver is older than the module's CUDA", "upgrade the NVIDIA driver", false},
    {36, "the driver lacks a call that the module makes", "upgrade the NVIDIA driver", false},
    {46, "the GPU is busy or reserved", "stop the process that holds it, or set its compute mode to DEFAULT", true},
    {kNoDeviceError, "the driver sees no GPU", kCheckTheDevices, true},
    {101, "CUDA_VISIBLE_DEVICES names a GPU wrongly", "compare it with the list of nvidia-smi -L", false},
    {209, "the module has no code for this card", kBuildForTheCard, false},
    {214, "the GPU's memory has an uncorrectable error", "reset the GPU or reboot, and check nvidia-smi -q -d ECC",
     false},
    {218, "the driver could not compile the module's PTX", kBuildForTheCard, false},
    {221, "the driver's PTX compiler is missing", "install the driver's libnvidia-ptxjitcompiler", false},
    {222, "the module's PTX is newer than the driver", "upgrade the NVIDIA driver", false},
    {223, "compiling PTX is switched off", "unset CUDA_DISABLE_PTX_JIT", false},
    {304, "the system refused one of the driver's calls", kCheckTheDevices, true},
    {802, "the system is not ready", "start nvidia-fabricmanager, in the same version as the driver", true},
    {803, "the driver's library and its kernel module are of different versions",
     "reboot or reload the kernel module after a driver upgrade, and keep other copies of libcuda off the library path",
     false},
    {804, "libcuda.so.1 is from a forward-compatibility package, which this GPU does not support",
     "take the cuda-compat folder off the library path, or upgrade the NVIDIA driver", false},
    {805, "the MPS daemon does not answer", "start nvidia-cuda-mps-control, or unset CUDA_MPS_PIPE_DIRECTORY", true},
    {999, "the driver is in a bad state or still starting", kCheckTheDevices, true},
});

GpuFault numbered_fault(int error, const std::string& detail) {
  const auto* known = std::ranges::find(kKnownErrors, error, &KnownError::number);
  if (known == kKnownErrors.end()) return broken_driver_fault(detail);
  return {known->meaning + (" (" + detail + ")"), known->remedy, known->may_pass};
}

std::string upgrade_remedy(int needed_version) {
  std::string remedy = "upgrade the NVIDIA driver to one for CUDA " + cuda_version_text(needed_version);
  if (needed_version == 12000) return remedy + " (525 or later)";
  if (needed_version == 13000) return remedy + " (580 or later)";
  return remedy;
}

std::string last_line(std::string text) {
  text.erase(text.find_last_not_of("\r\n ") + 1);
  return text.substr(text.rfind('\n') + 1);
}

}  // namespace

GpuFault no_driver_fault(const std::string& load_error) {
  return {"there is no NVIDIA driver to load (" + load_error + ")",
          "install the NVIDIA driver with its libcuda, or give a container the GPU with --gpus all"};
}

GpuFault broken_driver_fault(const std::string& cause) { return {cause, kCheckTheDriver}; }

GpuFault driver_error_fault(const std::string& function, int error) {
  GpuFault fault = numbered_fault(error, function + " gave error " + std::to_string(error));
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (error != kNoDeviceError || visible == nullptr) return fault;
  fault.cause += " with CUDA_VISIBLE_DEVICES=\"" + std::string(visible) + '"';
  const bool hides_all = *visible == '\0' || *visible == '-';
  if (hides_all) return {fault.cause, "unset CUDA_VISIBLE_DEVICES"};
  return {fault.cause, "compare that with the list of nvidia-smi -L, and " + fault.remedy, fault.may_pass};
}

GpuFault no_such_gpu_fault(int index, int num_gpus) {
  if (num_gpus == 0) return numbered_fault(kNoDeviceError, "it counts 0 devices");
  return {"there is no CUDA" + std::to_string(index) + ": the driver shows " + std::to_string(num_gpus) +
              (num_gpus == 1 ? " GPU" : " GPUs"),
          "choose one that `outrider inspect gpu` lists with --device, or change CUDA_VISIBLE_DEVICES"};
}

GpuFault no_module_fault(const std::vector<CudaModule>& modules) {
  if (std::ranges::any_of(modules, &CudaModule::is_of_another_build)) {
    return {"the CUDA module is from another build than the program",
            "install the program and its modules together and restart it, or rebuild both; check OUTRIDER_MODULE_DIR "
            "if it is set"};
  }
  if (!modules.empty())
    return {"the CUDA module does not load", "install the library that it lacks, or reinstall Outrider"};
  std::string folders;
  for (const std::filesystem::path& folder : module_folders())
    folders += (folders.empty() ? "" : " or ") + folder.string();
  return {"there is no CUDA module (liboutrider-cuda.so) in " + folders,
          "install a release that has the module, or build with the CUDA Toolkit installed"};
}

GpuFault unsuited_fault(const std::vector<CudaModule>& modules, int cuda_version, const GpuFacts& gpu) {
  constexpr int kOldestCapability = 70;
  constexpr int kOldestCuda13Capability = 75;
  const auto loads = [](const CudaModule& module) { return module.load_error.empty(); };
  // A stale module may be the very one that suits.
  if (std::ranges::none_of(modules, loads) || std::ranges::any_of(modules, &CudaModule::is_of_another_build))
    return no_module_fault(modules);
  const bool has_cuda12 =
      std::ranges::any_of(modules, [](const auto& module) { return module.toolkit_version / 1000 == 12; });
  const std::string add_cuda12 = "install the CUDA 12 module, liboutrider-cuda12.so";

  int needed_version = INT_MAX;
  for (const CudaModule& module : suitable_modules(modules, INT_MAX, gpu.capability)) {
    needed_version = std::min(needed_version, needed_cuda_version(module, gpu.capability));
  }
  if (needed_version != INT_MAX) {
    return {"the driver is too old: it supports CUDA " + cuda_version_text(cuda_version) + ", and " +
                cuda_version_text(needed_version) + " is needed",
            upgrade_remedy(needed_version) + (cuda_version / 1000 == 12 && !has_cuda12 ? ", or " + add_cuda12 : "")};
  }
  const std::string cause =
      "no module has code for the " + gpu.name + ", of compute capability " + capability_text(gpu.capability);
  if (gpu.capability < kOldestCapability) return {cause, "use a card of capability 7.0 or later"};
  return {cause, gpu.capability < kOldestCuda13Capability && !has_cuda12 ? add_cuda12 : kBuildForTheCard};
}

GpuFault kernel_fault(const CudaModule& module, const std::string& message) {
  // The module ends the message of a failed call with CUDA's number for the error.
  constexpr std::string_view kMark = "(error ";
  const size_t mark = message.rfind(kMark);
  const int error = mark == std::string::npos ? 0 : std::atoi(message.c_str() + mark + kMark.size());
  return numbered_fault(error, "a kernel of " + module.path.filename().string() + " did not run: " + message);
}

GpuFault unfinished_fault(const ChildOutcome& outcome, const std::string& activity) {
  std::string cause = "the process that tries the GPU " + (outcome.failure.empty() ? "ended early" : outcome.failure);
  if (!activity.empty()) cause += " while " + activity;
  if (const std::string said = last_line(outcome.log); !said.empty()) cause += ", after printing \"" + said + '"';
  if (activity.empty())
    return {cause, "let the program start itself through /proc/self/exe, and raise any limit on tasks"};
  if (activity.starts_with("loading /")) return {cause, "reinstall Outrider, since that file is damaged"};
  return broken_driver_fault(cause);
}

std::string cuda_version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string capability_text(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

std::string describe_driver(const DriverFacts& driver) {
  std::string text = driver.kernel_version.empty() ? "no kernel module" : "kernel module " + driver.kernel_version;
  if (driver.library_path.empty()) return text + ", no libcuda";
  text += ", " + driver.library_path;
  return driver.cuda_version == 0 ? text : text + " for CUDA " + cuda_version_text(driver.cuda_version);
}

std::string describe_module(const CudaModule& module) {
  if (!module.load_error.empty()) return module.path.string() + ", which does not load: " + module.load_error;
  const auto listed = [](const std::string& targets) { return targets.empty() ? "none" : targets; };
  return module.path.string() + " (CUDA " + cuda_version_text(module.toolkit_version) +
         ", machine code: " + listed(module.machine_code) + ", PTX: " + listed(module.ptx) + ")";
}

std::string explain_fault(const GpuProbe& probe) {
  const GpuFault& fault = probe.fault.value();
  std::string found = describe_driver(probe.driver);
  if (probe.gpu) found += "; " + probe.gpu->name + " (" + capability_text(probe.gpu->capability) + ")";
  for (const CudaModule& module : probe.modules) found += "; " + describe_module(module);
  return fault.cause + ". Found: " + found + ". Remedy: " + fault.remedy;
}

}  // namespace outrider::kernels
