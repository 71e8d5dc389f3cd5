// The sentence for an exception that ends a command.
#pragma once

#include <exception>
#include <new>
#include <string>
#include <system_error>

namespace outrider::cli {

// The library's own words for a failed allocation name neither the cause nor a remedy.
inline std::string describe_failure(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return "memory ran out; free some, or raise the limit on this process";
  }
  const auto* of_system = dynamic_cast<const std::system_error*>(&error);
  if (of_system != nullptr && of_system->code() == std::errc::resource_unavailable_try_again) {
    return "a thread could not be started; raise this process's limit on memory or on tasks, or lower -t";
  }
  return error.what();
}

}  // namespace outrider::cli
