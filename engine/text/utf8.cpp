#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

constexpr char32_t kReplacementCharacter = 0xFFFD;

}  // namespace

Utf8Character first_character(std::string_view bytes) {
  using Status = Utf8Character::Status;
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Status::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Status::kInvalid, 1, kReplacementCharacter};

  const size_t num_bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range is what rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7FU >> num_bytes);
  for (size_t i = 1; i < num_bytes; ++i) {
    if (i == bytes.size()) return {Status::kUnfinished, i, kReplacementCharacter};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < lowest || byte > highest) return {Status::kInvalid, i, kReplacementCharacter};
    code = code << 6U | (byte & 0x3FU);
    lowest = 0x80;
    highest = 0xBF;
  }
  return {Status::kValid, num_bytes, code};
}

Utf8Character last_character(std::string_view bytes) {
  for (size_t num_bytes = 1; num_bytes <= 4 && num_bytes <= bytes.size(); ++num_bytes) {
    const std::string_view tail = bytes.substr(bytes.size() - num_bytes);
    if ((static_cast<unsigned char>(tail[0]) & 0xC0U) == 0x80) continue;
    const Utf8Character character = first_character(tail);
    if (character.num_bytes == num_bytes) return character;
    break;
  }
  return {Utf8Character::Status::kInvalid, 1, kReplacementCharacter};
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const unsigned num_trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xFF80U >> num_trailing | code >> (6 * num_trailing));
  for (unsigned i = num_trailing; i-- > 0;) text += static_cast<char>(0x80U | (code >> (6 * i) & 0x3FU));
}

bool is_white_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 ||
         code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

size_t num_valid_bytes(std::string_view bytes) {
  size_t position = 0;
  while (position < bytes.size()) {
    const Utf8Character character = first_character(bytes.substr(position));
    if (character.status != Utf8Character::Status::kValid) break;
    position += character.num_bytes;
  }
  return position;
}

bool is_valid_utf8(std::string_view bytes) { return num_valid_bytes(bytes) == bytes.size(); }

std::string replace_invalid_utf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Utf8Character character = first_character(bytes);
    append_utf8(text, character.code);
    bytes.remove_prefix(character.num_bytes);
  }
  return text;
}

}  // namespace outrider::engine
