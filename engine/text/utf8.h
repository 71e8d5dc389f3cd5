// UTF-8 as the Unicode standard defines it: no overlong forms, no surrogates, nothing past U+10FFFF.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace outrider::engine {

struct Utf8Character {
  enum class Status { kValid, kInvalid, kUnfinished };  // unfinished: the text ends where more bytes could complete it

  Status status = Status::kValid;
  size_t num_bytes = 1;  // if not valid, of the longest start of a valid character, and at least 1
  char32_t code = 0;     // U+FFFD if not valid
};

// The first character of `bytes`, which is not empty.
[[nodiscard]] Utf8Character first_character(std::string_view bytes);
// The last character of `bytes`, which is not empty.
[[nodiscard]] Utf8Character last_character(std::string_view bytes);
void append_utf8(std::string& text, char32_t code);

// Unicode's White_Space property.
[[nodiscard]] bool is_white_space(char32_t code);

// The length of the longest start of `bytes` that is valid.
[[nodiscard]] size_t num_valid_bytes(std::string_view bytes);
[[nodiscard]] bool is_valid_utf8(std::string_view bytes);
// Puts U+FFFD for each broken character, as Python's errors="replace" does.
[[nodiscard]] std::string replace_invalid_utf8(std::string_view bytes);

}  // namespace outrider::engine
