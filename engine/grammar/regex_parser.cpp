#include "engine/grammar/regex_parser.h"

#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace outrider::engine::grammar {
namespace {

// By a general category's name, such as Lu, or its first letter.
CharSet unicode_category(const std::string& name) {
  static const auto kCategories = [] {
    std::map<std::string, std::vector<CharRange>> categories;
    for (utf8proc_int32_t first = 0, end = 0; end <= static_cast<utf8proc_int32_t>(kLastChar); first = end) {
      const utf8proc_category_t category = utf8proc_category(first);
      while (end <= static_cast<utf8proc_int32_t>(kLastChar) && utf8proc_category(end) == category) ++end;
      const std::string found = utf8proc_category_string(first);
      const CharRange range = {static_cast<char32_t>(first), static_cast<char32_t>(end - 1)};
      for (const std::string& key : {found, found.substr(0, 1)}) categories[key].push_back(range);
    }
    return categories;
  }();
  const auto found = kCategories.find(name);
  if (found == kCategories.end()) throw Unenforceable("\\p takes only general categories, such as L or Nd");
  return CharSet(found->second);
}

class RegexParser {
 public:
  RegexParser(std::string_view source, WorkLimit& work) : source_(to_characters(source)), rest_(source_), work_(work) {}

  Regex parse() {
    Regex regex = choice(0);
    if (!rest_.empty()) throw Unenforceable("a ) has no (");
    return regex;
  }

 private:
  using Kind = Regex::Kind;
  static constexpr int kMaxDepth = 64;

  bool skip(std::u32string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take() {
    if (rest_.empty()) throw Unenforceable("it ends too early");
    const char32_t character = rest_[0];
    rest_.remove_prefix(1);
    return character;
  }

  // Also skips the end.
  std::string take_until(char32_t end) {
    std::string text;
    for (char32_t character = take(); character != end; character = take()) {
      text += character < 0x80 ? static_cast<char>(character) : '?';
    }
    return text;
  }

  Regex choice(int depth) {
    if (depth > kMaxDepth) throw Unenforceable("its groups are nested too deeply");
    Regex result{.kind = Kind::kChoice};
    do {
      Regex& sequence = result.parts.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') sequence.parts.push_back(repeated(atom(depth)));
    } while (skip(U"|"));
    if (result.parts.size() == 1) return std::move(result.parts[0]);
    return result;
  }

  Regex atom(int depth) {
    if (skip(U"(")) return group(depth);
    if (skip(U"^")) return {.kind = Kind::kStart};
    if (skip(U"$")) return {.kind = Kind::kEnd};
    if (rest_[0] == '*' || rest_[0] == '+' || rest_[0] == '?') throw Unenforceable("a quantifier follows nothing");
    if (skip(U"\\b") || skip(U"\\B")) throw Unenforceable("word boundaries are not supported");
    Regex result{.kind = Kind::kCharacters};
    result.characters = skip(U"[") ? char_class() : skip(U".") ? ~CharSet::of(U"\n\r\u2028\u2029") : element();
    return result;
  }

  Regex group(int depth) {
    Regex result;
    if (skip(U"?=")) {
      result.kind = Kind::kAhead;
    } else if (skip(U"?!")) {
      result.kind = Kind::kNotAhead;
    } else if (skip(U"?<=") || skip(U"?<!")) {
      throw Unenforceable("lookbehinds are not supported");
    } else if (skip(U"?<") || skip(U"?P<")) {
      take_until('>');
    } else if (!skip(U"?:") && skip(U"?")) {
      throw Unenforceable("flags are not supported");
    }
    result.parts.push_back(choice(depth + 1));
    if (!skip(U")")) throw Unenforceable("a ( has no )");
    return result;
  }

  Regex repeated(Regex part) {
    Regex result{.kind = Kind::kRepeat};
    if (skip(U"+")) {
      result.min_count = 1;
    } else if (skip(U"?")) {
      result.max_count = 1;
    } else if (!skip(U"*") && !read_counts(result)) {
      return part;
    }
    skip(U"?");  // laziness changes no match's existence
    result.parts.push_back(std::move(part));
    return result;
  }

  // A brace that starts no counts is a plain character.
  bool read_counts(Regex& repeat) {
    const std::u32string_view start = rest_;
    const std::optional<int> min_count = skip(U"{") ? count() : std::nullopt;
    const std::optional<int> max_count = min_count && skip(U",") ? count() : min_count;
    if (!min_count || !skip(U"}")) {
      rest_ = start;
      return false;
    }
    if (max_count && *max_count < *min_count) throw Unenforceable("a quantifier's counts are out of order");
    repeat.min_count = *min_count;
    repeat.max_count = max_count.value_or(Pattern::kUnbounded);
    return true;
  }

  std::optional<int> count() {
    constexpr int kBeyondAnyLimit = 100'000'000;
    std::optional<int> value;
    while (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9') {
      value = std::min(value.value_or(0) * 10 + hex_digit_value(take()), kBeyondAnyLimit);
    }
    return value;
  }

  CharSet char_class() {
    const bool is_negated = skip(U"^");
    std::vector<CharRange> ranges;
    while (!skip(U"]")) {
      const CharSet first = element();
      ranges.insert(ranges.end(), first.ranges().begin(), first.ranges().end());
      if (!is_single(first) || rest_.starts_with(U"-]") || !skip(U"-")) continue;
      const CharSet last = element();
      ranges.insert(ranges.end(), last.ranges().begin(), last.ranges().end());
      const CharRange range =
          is_single(last) ? CharRange{first.ranges()[0].first, last.ranges()[0].first} : CharRange{'-', '-'};
      if (range.first > range.last) throw Unenforceable("a range is out of order");
      ranges.push_back(range);
    }
    const CharSet members(std::move(ranges));
    return is_negated ? ~members : members;
  }

  static bool is_single(const CharSet& set) {
    return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].last;
  }

  // One character, or the class that an escape names.
  CharSet element() {
    const bool is_escaped = skip(U"\\");
    char32_t character = take();
    if (const std::optional<CharSet> named = is_escaped ? named_class(character | 0x20U) : std::nullopt) {
      work_.spend(8 * named->ranges().size());
      return character >= 'a' ? *named : ~*named;
    }
    if (is_escaped) character = unescape(character);
    if (character >= 0xD800 && character <= 0xDFFF) throw Unenforceable("it names half of a surrogate pair");
    return {{character, character}};
  }

  std::optional<CharSet> named_class(char32_t letter) {
    switch (letter) {
      case 'd':
        return CharSet{{'0', '9'}};
      case 'w':
        return CharSet{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
      case 's':
        return CharSet::of(U"\t\n\v\f\r \u00A0\u1680\u2028\u2029\u202F\u205F\u3000\uFEFF") | CharSet{{0x2000, 0x200A}};
      case 'p':
        return unicode_category(skip(U"{") ? take_until('}') : "");
      default:
        return std::nullopt;
    }
  }

  char32_t unescape(char32_t letter) {
    constexpr std::u32string_view kLetters = U"0btnvfr";
    constexpr char32_t kMeanings[] = {0, '\b', '\t', '\n', '\v', '\f', '\r'};
    if (const size_t index = kLetters.find(letter); index != std::u32string_view::npos) return kMeanings[index];
    if (letter == 'c') return take() % 32;
    if (letter == 'x') return hex(2);
    if (letter == 'u') return unicode_escape();
    if (letter == 'k' || (letter >= '1' && letter <= '9')) throw Unenforceable("backreferences are not supported");
    if ((letter | 0x20U) >= 'a' && (letter | 0x20U) <= 'z') {
      throw Unenforceable(std::string("the escape \\") + static_cast<char>(letter) + " is not supported");
    }
    return letter;
  }

  char32_t unicode_escape() {
    if (skip(U"{")) {
      char32_t code = hex(1);
      while (code <= kLastChar && !skip(U"}")) code = code * 16 + hex(1);
      if (code > kLastChar) throw Unenforceable("an escape is past U+10FFFF");
      return code;
    }
    const char32_t high = hex(4);
    if (high < 0xD800 || high > 0xDBFF || !skip(U"\\u")) return high;
    const char32_t low = hex(4);
    return low < 0xDC00 || low > 0xDFFF ? high : 0x10000 + ((high - 0xD800) << 10U) + (low - 0xDC00);
  }

  char32_t hex(int num_digits) {
    char32_t code = 0;
    for (int i = 0; i < num_digits; ++i) {
      const int digit = hex_digit_value(take());
      if (digit < 0) throw Unenforceable("an escape lacks a hexadecimal digit");
      code = code * 16 + digit;
    }
    return code;
  }

  std::u32string source_;
  std::u32string_view rest_;
  WorkLimit& work_;
};

}  // namespace

Regex parse_regex(std::string_view source, WorkLimit& work) {
  work.spend(8 * source.size());
  return RegexParser(source, work).parse();
}

}  // namespace outrider::engine::grammar
