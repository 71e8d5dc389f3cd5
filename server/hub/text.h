// ASCII helpers for names and settings.
#pragma once

#include <string>
#include <string_view>

namespace outrider::hub {

inline std::string lowercase(std::string text) {
  for (char& character : text) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
  }
  return text;
}

// Without a byte order mark or the white space around it.
inline std::string trimmed(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kSpaces = " \t\r\n";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(kSpaces) + 1 - first));
}

inline bool is_hex(std::string_view text, size_t num_digits) {
  return text.size() == num_digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace outrider::hub
