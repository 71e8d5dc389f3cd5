#include "config/words.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace outrider::config {
namespace {

// Case, dashes and underscores are what people get wrong most, so they cost nothing.
std::string letters_of(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](char c) { return c == '-' || c == '_'; });
  return letters;
}

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == to[j - 1] ? 0 : 1)});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim(std::string_view text) {
  // The last is the no-break space, which comes with text that is copied from a web page.
  constexpr std::array<std::string_view, 5> kSpaces = {" ", "\t", "\r", "\n", "\xC2\xA0"};
  for (size_t length = 0; length != text.size();) {
    length = text.size();
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::vector<std::string_view> split_words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!(text = trim(text)).empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(words.back().size());
  }
  return words;
}

std::string one_line(std::string_view text) {
  constexpr size_t kMaxBytes = 200;
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string result;
  for (const char character : text.substr(0, kMaxBytes)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte >= ' ' && byte != 0x7f) {
      result += character;
    } else {
      result += {'\\', 'x', kHexDigits[byte / 16], kHexDigits[byte % 16]};
    }
  }
  return text.size() > kMaxBytes ? result + "..." : result;
}

std::string_view closest_word(std::string_view typed, const std::vector<std::string_view>& candidates) {
  constexpr size_t kMaxLetters = 64;
  const std::string letters = letters_of(typed);
  if (letters.size() > kMaxLetters) return {};
  size_t limit = std::min<size_t>(letters.size() / 3, 3) + 1;
  std::string_view closest;
  for (const std::string_view candidate : candidates) {
    if (const size_t distance = edit_distance(letters, letters_of(candidate)); distance < limit) {
      limit = distance;
      closest = candidate;
    }
  }
  return closest;
}

std::string plain_lines(std::string_view bytes) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
  std::string text;
  char previous = 0;
  for (const char c : bytes) {
    if (c != '\n' || previous != '\r') text += c == '\r' ? '\n' : c;
    previous = c;
  }
  return text;
}

}  // namespace outrider::config
