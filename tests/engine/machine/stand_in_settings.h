// How a test tells the stand-in driver and module what to be. tests/stand_in_gpu.py lists the settings.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>

namespace outrider::test::stand_in {

inline std::string text(const std::string& name, const std::string& otherwise = {}) {
  const char* value = std::getenv(("STAND_IN_" + name).c_str());
  return value == nullptr ? otherwise : value;
}

inline int number(const std::string& name, int otherwise) { return std::stoi(text(name, std::to_string(otherwise))); }

inline size_t total_bytes() { return static_cast<size_t>(number("TOTAL_MIB", 16384)) << 20U; }
inline size_t free_bytes() { return total_bytes() - (static_cast<size_t>(number("TAKEN_MIB", 0)) << 20U); }

inline void fail_if_asked(const std::string& place) {
  if (text("CRASH_IN") == place) std::abort();
  while (text("HANG_IN") == place) pause();
}

}  // namespace outrider::test::stand_in
