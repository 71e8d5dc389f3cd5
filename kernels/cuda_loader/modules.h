// The CUDA modules of this install, and which of them suit a driver and a card.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "kernels/cuda_loader/shared_library.h"

namespace outrider::kernels {

struct CudaModule {
  std::filesystem::path path;
  int toolkit_version = 0;  // these three as OutriderCudaBuild has them
  std::string machine_code;
  std::string ptx;
  std::string load_error;            // if there is one, those three are not known
  bool is_of_another_build = false;  // which is then its load_error
};

// OUTRIDER_MODULE_DIR if it is set; otherwise the program's own folder and ../lib/outrider.
std::vector<std::filesystem::path> module_folders();
// The first file of each name in those folders.
std::vector<std::filesystem::path> find_modules();
// Both load the module into this process, which does not call the driver. The first throws BackendError, also for a
// module of another build.
SharedLibrary open_module(const std::filesystem::path& path);
CudaModule read_module(const std::filesystem::path& path);

enum class GpuCode : uint8_t { kMachineCode, kPtx, kNone };

GpuCode code_for(const CudaModule& module, int capability);
// The oldest driver that runs it on such a card, by the version of CUDA that the driver supports.
int needed_cuda_version(const CudaModule& module, int capability);
// Best first: machine code before PTX, and then the newer toolkit.
std::vector<CudaModule> suitable_modules(std::vector<CudaModule> modules, int cuda_version, int capability);

}  // namespace outrider::kernels
