#include "server/chat/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "engine/text/utf8.h"

namespace outrider::jinja {
namespace {

using engine::first_character;
using engine::last_character;

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80; }

Text reverse_bytes(const Text& text) {
  Budget::spend_on_characters(text.size());
  Text result;
  for (size_t end = text.size(); end > 0; --end) result.append(text, end - 1, end);
  return result;
}

// The length of the run of whitespace, or of other characters, at one end.
size_t num_run_bytes(std::string_view text, bool of_space, bool from_right) {
  size_t num_bytes = 0;
  while (num_bytes < text.size()) {
    const auto character =
        from_right ? last_character(text.substr(0, text.size() - num_bytes)) : first_character(text.substr(num_bytes));
    if (is_in_class(character.code, CharacterClass::kSpace) != of_space) break;
    num_bytes += character.num_bytes;
  }
  Budget::spend_on_characters(num_bytes);
  return num_bytes;
}

// The words come in the order in which they are cut off.
MeteredVector<Text> split_words(const Text& text, int64_t max_splits, bool from_right) {
  MeteredVector<Text> words;
  size_t begin = 0;
  size_t end = text.size();
  const auto rest = [&] { return text.view().substr(begin, end - begin); };
  const auto cut = [&](size_t num_bytes) {
    (from_right ? end : begin) = from_right ? end - num_bytes : begin + num_bytes;
    return from_right ? text.part(end, end + num_bytes) : text.part(begin - num_bytes, begin);
  };
  while (true) {
    cut(num_run_bytes(rest(), /*of_space=*/true, from_right));
    if (begin == end) return words;
    const bool takes_rest = std::ssize(words) == max_splits;
    words.push_back(cut(takes_rest ? end - begin : num_run_bytes(rest(), /*of_space=*/false, from_right)));
  }
}

void set_case(char32_t code, bool upper, bool starts_word, std::string& bytes) {
  const auto signed_code = static_cast<utf8proc_int32_t>(code);
  if (code < 0x80) {
    if (upper ? code >= 'a' && code <= 'z' : code >= 'A' && code <= 'Z') bytes[0] ^= 'a' - 'A';
  } else if (code == U'ß' && upper) {
    bytes = starts_word ? "Ss" : "SS";
  } else if (code == U'İ' && !upper) {
    bytes = "i\u0307";
  } else {
    bytes.clear();
    const auto convert = !upper ? utf8proc_tolower : starts_word ? utf8proc_totitle : utf8proc_toupper;
    engine::append_utf8(bytes, static_cast<char32_t>(convert(signed_code)));
  }
}

}  // namespace

bool is_in_class(char32_t code, CharacterClass character_class) {
  if (character_class == CharacterClass::kSpace) return engine::is_white_space(code) || (code >= 0x1C && code <= 0x1F);
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  const auto within = [=](utf8proc_category_t first, utf8proc_category_t last) {
    return category >= first && category <= last;
  };
  switch (character_class) {
    case CharacterClass::kDigit:
      return category == UTF8PROC_CATEGORY_ND;
    case CharacterClass::kNumeral:
      return within(UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
    case CharacterClass::kPrintable:
      return code == ' ' || within(UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
    case CharacterClass::kLetter:
      return within(UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO);
    case CharacterClass::kLetterOrDigit:
      return within(UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO) || within(UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
    case CharacterClass::kLower:
      return category == UTF8PROC_CATEGORY_LL;
    case CharacterClass::kUpper:
      return category == UTF8PROC_CATEGORY_LU;
    default:
      return within(UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT);
  }
}

std::string character_of(int64_t code) {
  if (code < 0 || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) throw RenderError("a number is no character");
  std::string bytes;
  engine::append_utf8(bytes, static_cast<char32_t>(code));
  return bytes;
}

size_t count_characters(std::string_view text) {
  Budget::spend(text.size() / 16);
  return static_cast<size_t>(std::count_if(text.begin(), text.end(), starts_character));
}

size_t position_of_character(std::string_view text, size_t index) {
  size_t position = 0;
  while (position < text.size() && (!starts_character(text[position]) || index-- > 0)) ++position;
  Budget::spend(position / 16);
  return position;
}

void for_each_character(std::string_view text, const std::function<void(char32_t, size_t, size_t)>& visit) {
  Budget::spend_on_characters(text.size());
  for (size_t begin = 0; begin < text.size();) {
    const engine::Utf8Character character = first_character(text.substr(begin));
    visit(character.code, begin, begin + character.num_bytes);
    begin += character.num_bytes;
  }
}

Text rewrite_characters(const Text& text, const std::function<void(char32_t, std::string&)>& rewrite) {
  Text result;
  std::string bytes;
  for_each_character(text.view(), [&](char32_t code, size_t begin, size_t end) {
    bytes = text.view().substr(begin, end - begin);
    rewrite(code, bytes);
    result.append(bytes, text.is_input(begin));
  });
  return result;
}

size_t find(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size()) return kNotFound;
  if (part.empty()) return from;
  const auto* match =
      static_cast<const char*>(memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t position = match == nullptr ? text.size() : static_cast<size_t>(match - text.data());
  Budget::spend(1 + (position - from + part.size()) / 16);
  return match == nullptr ? kNotFound : position;
}

size_t find_last(std::string_view text, std::string_view part) {
  const size_t from_end = find(reverse_bytes(Text(text)).view(), reverse_bytes(Text(part)).view());
  return from_end == kNotFound ? kNotFound : text.size() - from_end - part.size();
}

engine::ByteRange stripped_range(std::string_view text, Sides sides, const Text* characters) {
  engine::ByteRange range{0, text.size()};
  const auto num_stripped_bytes = [&](bool from_right) -> size_t {
    const std::string_view rest = text.substr(range.begin, range.end - range.begin);
    if (characters == nullptr || rest.empty()) return num_run_bytes(rest, /*of_space=*/true, from_right);
    const size_t num_bytes = (from_right ? last_character(rest) : first_character(rest)).num_bytes;
    const std::string_view character = rest.substr(from_right ? rest.size() - num_bytes : 0, num_bytes);
    return find(characters->view(), character) == kNotFound ? 0 : num_bytes;
  };
  for (size_t n = 0; sides != Sides::kRight && (n = num_stripped_bytes(/*from_right=*/false)) > 0;) range.begin += n;
  for (size_t n = 0; sides != Sides::kLeft && (n = num_stripped_bytes(/*from_right=*/true)) > 0;) range.end -= n;
  return range;
}

MeteredVector<Text> split(const Text& text, const Text* separator, int64_t max_splits) {
  if (separator == nullptr) return split_words(text, max_splits, /*from_right=*/false);
  if (separator->empty()) throw RenderError("the separator is empty");
  MeteredVector<Text> parts;
  size_t begin = 0;
  for (size_t end = 0;
       std::ssize(parts) != max_splits && (end = find(text.view(), separator->view(), begin)) != kNotFound;) {
    parts.push_back(text.part(begin, end));
    begin = end + separator->size();
  }
  parts.push_back(text.part(begin, text.size()));
  return parts;
}

MeteredVector<Text> split_from_right(const Text& text, const Text* separator, int64_t max_splits) {
  MeteredVector<Text> parts;
  if (separator == nullptr) {
    parts = split_words(text, max_splits, /*from_right=*/true);
  } else {
    const Text reversed_separator = reverse_bytes(*separator);
    parts = split(reverse_bytes(text), &reversed_separator, max_splits);
    for (Text& part : parts) part = reverse_bytes(part);
  }
  std::reverse(parts.begin(), parts.end());
  return parts;
}

MeteredVector<Text> split_lines(const Text& text, bool keep_ends) {
  constexpr std::u32string_view kLineEnds = U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029";
  MeteredVector<Text> lines;
  size_t line_begin = 0;
  for_each_character(text.view(), [&](char32_t code, size_t begin, size_t end) {
    if (begin < line_begin || kLineEnds.find(code) == kNotFound) return;
    if (text.view().substr(begin, 2) == "\r\n") ++end;
    lines.push_back(text.part(line_begin, keep_ends ? end : begin));
    line_begin = end;
  });
  if (line_begin < text.size()) lines.push_back(text.part(line_begin, text.size()));
  return lines;
}

Text replace(const Text& text, const Text& old_part, const Text& new_part, int64_t max_count) {
  Text result;
  size_t num_copied = 0;
  size_t from = 0;
  for (int64_t count = 0; count != max_count; ++count) {
    const size_t match = find(text.view(), old_part.view(), from);
    if (match == kNotFound) break;
    Budget::spend(1);
    result.append(text, num_copied, match).append(new_part);
    from = num_copied = match + old_part.size();
    // The empty string is found once before each character, and at the end.
    if (old_part.empty()) from += match < text.size() ? first_character(text.view().substr(match)).num_bytes : 1;
  }
  result.append(text, num_copied, text.size());
  return result;
}

Text repeat(const Text& text, int64_t count) {
  Text result;
  if (count <= 0 || text.empty()) return result;
  Budget::spend(static_cast<uint64_t>(count));
  for (int64_t i = 0; i < count; ++i) result.append(text);
  return result;
}

Text change_case(const Text& text, LetterCase letter_case) {
  bool starts_word = true;
  return rewrite_characters(text, [&](char32_t code, std::string& bytes) {
    if (letter_case == LetterCase::kSwapped) {
      return set_case(code, is_in_class(code, CharacterClass::kLower), /*starts_word=*/false, bytes);
    }
    const bool is_uniform = letter_case == LetterCase::kLower || letter_case == LetterCase::kUpper;
    const bool upper = is_uniform ? letter_case == LetterCase::kUpper : starts_word;
    set_case(code, upper, !is_uniform && letter_case != LetterCase::kTitleFilter, bytes);
    if (letter_case == LetterCase::kTitleFilter) {
      starts_word = is_in_class(code, CharacterClass::kSpace) || std::u32string_view(U"-({[<").find(code) != kNotFound;
    } else {
      starts_word = letter_case == LetterCase::kTitleMethod && !is_in_class(code, CharacterClass::kCased);
    }
  });
}

Text pad(const Text& text, int64_t num_characters, Alignment alignment, const Text& fill) {
  const auto length = static_cast<int64_t>(count_characters(text.view()));
  const int64_t num_missing = std::max(num_characters, length) - length;
  int64_t num_before = alignment == Alignment::kLeft    ? 0
                       : alignment == Alignment::kRight ? num_missing
                                                        : num_missing / 2;
  if (alignment == Alignment::kCenterMethod && num_missing % 2 == 1 && num_characters % 2 == 1) ++num_before;
  Text result = repeat(fill, num_before);
  result.append(text).append(repeat(fill, num_missing - num_before));
  return result;
}

Text escape_html(const Text& text) {
  return rewrite_characters(text, [](char32_t code, std::string& bytes) {
    if (code == '&') bytes = "&amp;";
    if (code == '<') bytes = "&lt;";
    if (code == '>') bytes = "&gt;";
    if (code == '"') bytes = "&#34;";
    if (code == '\'') bytes = "&#39;";
  });
}

}  // namespace outrider::jinja
