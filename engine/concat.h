// Builds messages.
#pragma once

#include <sstream>
#include <string>

namespace outrider::engine {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace outrider::engine
