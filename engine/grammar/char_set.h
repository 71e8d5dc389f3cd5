#pragma once

#include <compare>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::engine::grammar {

inline constexpr char32_t kLastChar = 0x10FFFF;

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;

  auto operator<=>(const CharRange&) const = default;
};

// A set of characters that UTF-8 can hold, so never a surrogate.
class CharSet {
 public:
  CharSet() = default;
  explicit CharSet(std::vector<CharRange> ranges);
  CharSet(std::initializer_list<CharRange> ranges) : CharSet(std::vector<CharRange>(ranges)) {}
  static CharSet all() { return {{0, kLastChar}}; }
  static CharSet of(std::u32string_view characters);

  // Sorted, and apart from each other.
  [[nodiscard]] const std::vector<CharRange>& ranges() const { return ranges_; }
  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  [[nodiscard]] bool contains(char32_t character) const;

  [[nodiscard]] CharSet operator~() const;
  [[nodiscard]] CharSet operator|(const CharSet& other) const;
  [[nodiscard]] CharSet operator&(const CharSet& other) const { return ~(~*this | ~other); }

 private:
  std::vector<CharRange> ranges_;
};

// A broken character becomes U+FFFD.
[[nodiscard]] std::u32string to_characters(std::string_view utf8);
// -1 if it is none.
[[nodiscard]] int hex_digit_value(char32_t character);

}  // namespace outrider::engine::grammar
