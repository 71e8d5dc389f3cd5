#include "kernels/cuda_loader/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "kernels/backend.h"

namespace outrider::kernels {

SharedLibrary::SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw BackendError(dlerror());
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) throw BackendError(path() + " lacks the function " + name);
  return address;
}

bool SharedLibrary::has_function(const char* name) const { return dlsym(handle_, name) != nullptr; }

std::string SharedLibrary::path() const {
  link_map* entry = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &entry) != 0) return {};
  std::error_code ignored;
  return std::filesystem::canonical(entry->l_name, ignored);
}

}  // namespace outrider::kernels
