#include "engine/grammar/char_set.h"

#include <algorithm>
#include <utility>

#include "engine/text/utf8.h"

namespace outrider::engine::grammar {

CharSet::CharSet(std::vector<CharRange> ranges) {
  constexpr char32_t kBeforeSurrogates = 0xD7FF;
  constexpr char32_t kAfterSurrogates = 0xE000;
  const auto add = [this](char32_t first, char32_t last) {
    if (first > last) return;
    if (!ranges_.empty() && first <= ranges_.back().last + 1) {
      ranges_.back().last = std::max(ranges_.back().last, last);
    } else {
      ranges_.push_back({first, last});
    }
  };
  std::sort(ranges.begin(), ranges.end());
  for (const CharRange range : ranges) add(range.first, std::min(range.last, kBeforeSurrogates));
  for (const CharRange range : ranges) add(std::max(range.first, kAfterSurrogates), std::min(range.last, kLastChar));
}

CharSet CharSet::of(std::u32string_view characters) {
  std::vector<CharRange> ranges;
  for (const char32_t character : characters) ranges.push_back({character, character});
  return CharSet(std::move(ranges));
}

bool CharSet::contains(char32_t character) const {
  const auto found =
      std::partition_point(ranges_.begin(), ranges_.end(), [&](CharRange range) { return range.last < character; });
  return found != ranges_.end() && found->first <= character;
}

CharSet CharSet::operator~() const {
  std::vector<CharRange> gaps;
  char32_t first = 0;
  for (const CharRange range : ranges_) {
    if (range.first > first) gaps.push_back({first, range.first - 1});
    first = range.last + 1;
  }
  gaps.push_back({first, kLastChar});
  return CharSet(std::move(gaps));
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<CharRange> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

std::u32string to_characters(std::string_view utf8) {
  std::u32string characters;
  while (!utf8.empty()) {
    const Utf8Character character = first_character(utf8);
    characters += character.code;
    utf8.remove_prefix(character.num_bytes);
  }
  return characters;
}

int hex_digit_value(char32_t character) {
  if (character >= '0' && character <= '9') return static_cast<int>(character - '0');
  const char32_t lower = character | 0x20U;
  return lower >= 'a' && lower <= 'f' ? static_cast<int>(lower - 'a') + 10 : -1;
}

}  // namespace outrider::engine::grammar
