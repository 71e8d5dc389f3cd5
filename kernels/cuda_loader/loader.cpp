// Loads the CUDA module at run time, so that the program starts on a machine without it or without a driver.
#include <dlfcn.h>

#include <filesystem>
#include <string>

#include "kernels/backends.h"
#include "kernels/cuda_loader/module.h"

namespace outrider::kernels {

std::unique_ptr<Backend> make_cuda_backend(int device_index) {
  std::error_code error;
  const std::filesystem::path path =
      std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / "liboutrider-cuda.so";
  if (!std::filesystem::exists(path, error)) {
    throw BackendError("there is no CUDA module at " + path.string() + "; build with the CUDA Toolkit installed");
  }
  // Never closed: backends, and exceptions that they threw, refer to its code until the program ends.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module == nullptr ? nullptr : dlsym(module, "outrider_make_cuda_backend");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
  if (entry == nullptr) throw BackendError(std::string("the CUDA module does not load: ") + dlerror());
  std::unique_ptr<Backend> backend;
  reinterpret_cast<decltype(&outrider_make_cuda_backend)>(entry)(device_index, backend);
  return backend;
}

}  // namespace outrider::kernels
