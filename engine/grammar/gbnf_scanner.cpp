#include "engine/grammar/gbnf_scanner.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/grammar/compiler.h"
#include "engine/text/utf8.h"

namespace outrider::engine::grammar {

GbnfScanner::GbnfScanner(std::string_view source) : source_(source) {
  if (source_.starts_with("\xEF\xBB\xBF")) source_.remove_prefix(3);
  if (!is_valid_utf8(source_)) fail_at(num_valid_bytes(source_), "this is not UTF-8");
}

bool GbnfScanner::at_name() const {
  const int letter = at_end() ? 0 : source_[position_] | 0x20;
  return (letter >= 'a' && letter <= 'z') || at_digit() || at('-') || at('_');
}

bool GbnfScanner::skip(std::string_view text) {
  if (!source_.substr(position_).starts_with(text)) return false;
  position_ += text.size();
  return true;
}

void GbnfScanner::expect(std::string_view text) {
  if (!skip(text)) fail(concat("expected ", text));
}

void GbnfScanner::skip_spaces(bool skips_lines) {
  for (bool is_comment = false; !at_end(); ++position_) {
    is_comment = !at_line_end() && (is_comment || at('#'));
    if (!(is_comment || at(' ') || at('\t') || (skips_lines && at_line_end()))) return;
  }
}

bool GbnfScanner::skip_bar() {
  const size_t start = position_;
  skip_spaces(/*skips_lines=*/true);
  if (skip("|")) return true;
  position_ = start;
  return false;
}

std::string_view GbnfScanner::name() {
  if (!at_name()) fail("expected a rule's name");
  const size_t start = position_;
  while (at_name()) ++position_;
  return source_.substr(start, position_ - start);
}

int GbnfScanner::integer() {
  if (!at_digit()) fail("expected a number");
  int value = 0;
  const auto [end, error] = std::from_chars(source_.data() + position_, source_.data() + source_.size(), value);
  if (error != std::errc()) fail("the number is too large");
  position_ = end - source_.data();
  return value;
}

std::string GbnfScanner::literal() {
  const size_t start = position_ - 1;
  std::string text;
  while (!skip("\"")) {
    if (at_end()) fail_at(start, "the string is not closed");
    const char32_t code = character();
    if (CharSet{{code, code}}.empty()) fail_at(start, "the string has an escape that is no Unicode character");
    append_utf8(text, code);
  }
  return text;
}

CharSet GbnfScanner::char_class() {
  const size_t start = position_ - 1;
  const bool is_negated = skip("^");
  std::vector<CharRange> ranges;
  while (!skip("]")) {
    if (at_end()) fail_at(start, "the character class is not closed");
    const char32_t first = character();
    const bool is_range = !source_.substr(position_).starts_with("-]") && skip("-");
    ranges.push_back({first, is_range ? character() : first});
  }
  CharSet members(std::move(ranges));
  if (is_negated) members = ~members;
  if (members.empty()) fail_at(start, "the character class matches nothing");
  return members;
}

std::string GbnfScanner::token_spelling() {
  const size_t start = position_ - 1;
  const size_t last = source_.find('>', position_);
  if (last == std::string_view::npos) fail_at(start, "the token is not closed with >");
  position_ = last + 1;
  return std::string(source_.substr(start, position_ - start));
}

void GbnfScanner::fail_at(size_t position, const std::string& cause) const {
  constexpr size_t kNumShownBytes = 30;
  const std::string_view before = source_.substr(0, position);
  const std::string_view after = source_.substr(position, kNumShownBytes);
  const std::string_view shown = after.substr(0, after.find_first_of("\r\n"));
  throw GrammarError(concat("the grammar is wrong at line ", 1 + std::count(before.begin(), before.end(), '\n'),
                            ", column ", 1 + to_characters(before.substr(before.rfind('\n') + 1)).size(), ": ", cause,
                            shown.empty() ? "" : ", at " + printable(shown)));
}

char32_t GbnfScanner::character() {
  if (at_end()) fail("expected a character");
  if (!skip("\\")) {
    const Utf8Character found = first_character(source_.substr(position_));
    position_ += found.num_bytes;
    return found.code;
  }
  if (skip("x")) return hex(2);
  if (skip("u")) return hex(4);
  if (skip("U")) return hex(8);
  constexpr std::string_view kLetters = "trn\\\"[]-";
  constexpr std::u32string_view kMeanings = U"\t\r\n\\\"[]-";
  const size_t index = at_end() ? std::string_view::npos : kLetters.find(source_[position_]);
  if (index == std::string_view::npos) fail_at(position_ - 1, "unknown escape");
  ++position_;
  return kMeanings[index];
}

char32_t GbnfScanner::hex(int num_digits) {
  char32_t code = 0;
  for (int i = 0; i < num_digits; ++i, ++position_) {
    const int digit = at_end() ? -1 : hex_digit_value(static_cast<uint8_t>(source_[position_]));
    if (digit < 0) fail(concat("expected ", num_digits, " hexadecimal digits"));
    code = code * 16 + digit;
  }
  return code;
}

}  // namespace outrider::engine::grammar
