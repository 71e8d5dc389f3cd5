#pragma once

#include <string>
#include <string_view>

namespace outrider::engine {

// Text from a file, made fit for a one-line message: in quotes, cut short, with all but printable ASCII escaped.
std::string printable(std::string_view text);

}  // namespace outrider::engine
