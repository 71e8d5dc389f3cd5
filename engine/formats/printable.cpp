#include "engine/formats/printable.h"

namespace outrider::engine {

std::string printable(std::string_view text) {
  constexpr size_t kMaxBytes = 120;
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string result = "'";
  for (const char character : text.substr(0, kMaxBytes)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte >= ' ' && byte <= '~') {
      result += character;
    } else {
      result += {'\\', 'x', kHexDigits[byte / 16], kHexDigits[byte % 16]};
    }
  }
  return result + (text.size() > kMaxBytes ? "...'" : "'");
}

}  // namespace outrider::engine
