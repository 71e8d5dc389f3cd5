// Unicode normalisation.
#pragma once

#include <string>
#include <string_view>

namespace outrider::engine {

// Normalisation form C of valid UTF-8.
[[nodiscard]] std::string to_nfc(std::string_view text);

}  // namespace outrider::engine
