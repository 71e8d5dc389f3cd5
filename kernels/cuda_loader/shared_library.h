// A library that is opened at run time, so that the program starts without it.
#pragma once

#include <string>

namespace outrider::kernels {

// Never closed: objects that its code made, and exceptions that it threw, refer to it until the program ends.
class SharedLibrary {
 public:
  // Both throw BackendError with the dynamic linker's message.
  explicit SharedLibrary(const std::string& name);
  template <typename Function>
  [[nodiscard]] Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

  [[nodiscard]] bool has_function(const char* name) const;
  // With links resolved.
  [[nodiscard]] std::string path() const;

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  void* handle_;
};

}  // namespace outrider::kernels
