#include "kernels/cuda_loader/modules.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <tuple>

#include "kernels/cuda_loader/interface.h"
#include "kernels/cuda_loader/module.h"

namespace outrider::kernels {
namespace {

constexpr const char* kDescribeFunction = "outrider_describe_cuda_build";
constexpr const char* kInterfaceFunction = "outrider_cuda_interface";

class InterfaceMismatch : public BackendError {
 public:
  using BackendError::BackendError;
};

// Code for "90a" runs on 9.0 alone. Machine code for "80", and any code for "100f", runs on later cards of the same
// major version. PTX for "80" runs on every later card.
bool any_target_runs(const std::string& targets, int capability, bool is_ptx) {
  std::istringstream words(targets);
  for (std::string word; words >> word;) {
    const int target = std::atoi(word.c_str());
    const bool crosses_families = is_ptx && !word.ends_with('f');
    const bool runs = word.ends_with('a')
                          ? capability == target
                          : capability >= target && (crosses_families || capability / 10 == target / 10);
    if (runs) return true;
  }
  return false;
}

}  // namespace

std::vector<std::filesystem::path> module_folders() {
  const char* chosen = secure_getenv("OUTRIDER_MODULE_DIR");
  if (chosen != nullptr && *chosen != '\0') return {std::filesystem::absolute(chosen)};
  std::error_code ignored;
  const std::filesystem::path own = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  return {own, own.parent_path() / "lib" / "outrider"};
}

std::vector<std::filesystem::path> find_modules() {
  std::vector<std::filesystem::path> paths;
  for (const char* name : {"liboutrider-cuda.so", "liboutrider-cuda12.so"}) {
    for (const std::filesystem::path& folder : module_folders()) {
      std::error_code ignored;
      if (!std::filesystem::exists(folder / name, ignored)) continue;
      paths.push_back(folder / name);
      break;
    }
  }
  return paths;
}

SharedLibrary open_module(const std::filesystem::path& path) {
  const SharedLibrary module(path);
  // The first modules stated no interface. A library that is no module at all is told by the function that it lacks.
  if (!module.has_function(kInterfaceFunction)) std::ignore = module.function<void()>(kDescribeFunction);
  const std::string stated = module.has_function(kInterfaceFunction)
                                 ? module.function<decltype(outrider_cuda_interface)>(kInterfaceFunction)()
                                 : "not stated";
  if (stated == outrider_cuda_interface()) return module;
  throw InterfaceMismatch("the interface of " + path.filename().string() + " is " + stated + ", and the program's is " +
                          outrider_cuda_interface());
}

CudaModule read_module(const std::filesystem::path& path) {
  try {
    OutriderCudaBuild build;
    open_module(path).function<decltype(outrider_describe_cuda_build)>(kDescribeFunction)(build);
    return {path, build.toolkit_version, build.machine_code, build.ptx};
  } catch (const InterfaceMismatch& error) {
    return {.path = path, .load_error = error.what(), .is_of_another_build = true};
  } catch (const BackendError& error) {
    return {.path = path, .load_error = error.what()};
  }
}

GpuCode code_for(const CudaModule& module, int capability) {
  if (any_target_runs(module.machine_code, capability, /*is_ptx=*/false)) return GpuCode::kMachineCode;
  return any_target_runs(module.ptx, capability, /*is_ptx=*/true) ? GpuCode::kPtx : GpuCode::kNone;
}

int needed_cuda_version(const CudaModule& module, int capability) {
  // Machine code runs on any driver of the toolkit's major version, but no driver compiles PTX that is newer than it.
  return code_for(module, capability) == GpuCode::kPtx ? module.toolkit_version : module.toolkit_version / 1000 * 1000;
}

std::vector<CudaModule> suitable_modules(std::vector<CudaModule> modules, int cuda_version, int capability) {
  std::erase_if(modules, [&](const CudaModule& module) {
    return code_for(module, capability) == GpuCode::kNone || cuda_version < needed_cuda_version(module, capability);
  });
  std::ranges::stable_sort(modules, {}, [&](const CudaModule& module) {
    return std::pair(code_for(module, capability), -module.toolkit_version);
  });
  return modules;
}

}  // namespace outrider::kernels
