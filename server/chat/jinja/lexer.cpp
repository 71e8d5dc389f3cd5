#include "server/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "engine/text/utf8.h"
#include "server/chat/jinja/strings.h"
#include "server/chat/template_error.h"

namespace outrider::jinja {
namespace {

using Kind = Token::Kind;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

// Every line ends in \n, but for the last, which loses its end. A byte-order mark is dropped.
std::string normalize_lines(std::string_view source) {
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

size_t num_leading_space_bytes(std::string_view text) { return stripped_range(text, Sides::kLeft).begin; }

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() {
    if (const size_t num_valid = engine::num_valid_bytes(source_); num_valid < source_.size()) {
      advance(num_valid);
      throw_at_line(line_, "the template is not valid UTF-8");
    }
    while (position_ < source_.size()) {
      const size_t opening = find_opening(position_);
      read_text(opening);
      if (opening == source_.size()) break;
      const char kind = source_[opening + 1];
      if (const size_t raw_end = end_of_bare_tag(opening, "raw"); raw_end != kNotFound) {
        read_raw(raw_end);
      } else if (kind == '#') {
        skip_comment();
      } else {
        read_code(/*is_tag=*/kind == '%');
      }
    }
    emit(Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] std::string_view rest() const { return source_.substr(position_); }
  [[nodiscard]] char at(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
  [[nodiscard]] size_t num_opening_bytes(size_t opening) const {
    return at(opening + 2) == '-' || at(opening + 2) == '+' ? 3 : 2;
  }
  [[nodiscard]] size_t past_space(size_t position) const {
    return position + num_leading_space_bytes(source_.substr(position));
  }

  void advance(size_t num_bytes) {
    const std::string_view passed = rest().substr(0, num_bytes);
    line_ += static_cast<int>(std::count(passed.begin(), passed.end(), '\n'));
    position_ += passed.size();
  }
  void advance_to(size_t position) { advance(position - position_); }
  void emit(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  void emit_until(Kind kind, size_t end) {
    emit(kind, source_.substr(position_, end - position_));
    advance_to(end);
  }

  [[nodiscard]] size_t find_opening(size_t from) const {
    for (size_t brace = from; (brace = source_.find('{', brace)) != kNotFound; ++brace) {
      if (at(brace + 1) == '{' || at(brace + 1) == '%' || at(brace + 1) == '#') return brace;
    }
    return source_.size();
  }

  // If a tag that holds only `name` opens here, where its closing delimiter starts.
  [[nodiscard]] size_t end_of_bare_tag(size_t opening, std::string_view name) const {
    if (at(opening + 1) != '%') return kNotFound;
    const size_t word = past_space(opening + num_opening_bytes(opening));
    if (!source_.substr(word).starts_with(name)) return kNotFound;
    const size_t closing = past_space(word + name.size());
    return closes_at(closing, "%}") ? closing : kNotFound;
  }

  [[nodiscard]] bool closes_at(size_t position, std::string_view delimiter) const {
    const bool has_sign = at(position) == '-' || (at(position) == '+' && delimiter != "}}");
    return source_.substr(position + (has_sign ? 1 : 0)).starts_with(delimiter);
  }

  // Passes a closing delimiter and the whitespace that goes with it.
  void close(bool trims_newline) {
    const char sign = at(position_);
    advance(sign == '-' || sign == '+' ? 3 : 2);
    if (sign == '-') advance_to(past_space(position_));
    if (sign != '-' && sign != '+' && trims_newline && at(position_) == '\n') advance(1);
  }

  // The text up to an opening delimiter, less the whitespace that goes with that.
  void read_text(size_t opening) {
    std::string_view text = source_.substr(position_, opening - position_);
    const char sign = at(opening + 2);
    if (sign == '-') {
      text = text.substr(0, stripped_range(text, Sides::kRight).end);
    } else if (opening < source_.size() && sign != '+' && at(opening + 1) != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || position_ == 0 || at(position_ - 1) == '\n';
      if (starts_line && last_line + num_leading_space_bytes(text.substr(last_line)) == text.size())
        text = text.substr(0, last_line);
    }
    if (!text.empty()) emit(Kind::kText, text);
    advance_to(opening);
  }

  void skip_comment() {
    const size_t start = position_ + num_opening_bytes(position_);
    const size_t end = source_.find("#}", start);
    if (end == kNotFound) throw_at_line(line_, "a comment is not closed");
    advance_to(end > start && closes_at(end - 1, "#}") ? end - 1 : end);
    close(/*trims_newline=*/true);
  }

  void read_raw(size_t closing) {
    advance_to(closing);
    close(/*trims_newline=*/false);
    for (size_t opening = position_; (opening = find_opening(opening)) < source_.size(); ++opening) {
      const size_t end = end_of_bare_tag(opening, "endraw");
      if (end == kNotFound) continue;
      read_text(opening);
      advance_to(end);
      close(/*trims_newline=*/true);
      return;
    }
    throw_at_line(line_, "'raw' is not closed");
  }

  void read_code(bool is_tag) {
    const int first_line = line_;
    const std::string_view delimiter = is_tag ? "%}" : "}}";
    emit_until(is_tag ? Kind::kTagBegin : Kind::kPrintBegin, position_ + num_opening_bytes(position_));
    int num_open_braces = 0;  // {{ {'a': {}} }} does not end at the first }}
    for (advance_to(past_space(position_)); num_open_braces > 0 || !closes_at(position_, delimiter);
         advance_to(past_space(position_))) {
      if (position_ == source_.size()) throw_at_line(first_line, "'" + std::string(delimiter) + "' is missing");
      if (at(position_) == '{') ++num_open_braces;
      if (at(position_) == '}') --num_open_braces;
      read_token();
    }
    emit(is_tag ? Kind::kTagEnd : Kind::kPrintEnd, delimiter);
    close(/*trims_newline=*/is_tag);
  }

  void read_token() {
    const char first = at(position_);
    if (first == '"' || first == '\'') return read_string();
    if (is_digit(first)) return emit_until(Kind::kNumber, end_of_number());
    if (const size_t end = end_of_word(position_); end > position_) return emit_until(Kind::kName, end);
    for (const std::string_view symbol : {"**", "//", "==", "!=", "<=", ">="}) {
      if (rest().starts_with(symbol)) return emit_until(Kind::kSymbol, position_ + 2);
    }
    emit_until(Kind::kSymbol, position_ + engine::first_character(rest()).num_bytes);  // the parser refuses strays
  }

  [[nodiscard]] size_t end_of_word(size_t end) const {
    while (end < source_.size()) {
      const engine::Utf8Character character = engine::first_character(source_.substr(end));
      if (character.code != '_' && !is_in_class(character.code, CharacterClass::kLetterOrDigit)) break;
      end += character.num_bytes;
    }
    return end;
  }

  [[nodiscard]] size_t end_of_digits(size_t end) const {
    while (is_digit(at(end)) || (at(end) == '_' && is_digit(at(end + 1)))) ++end;
    return end;
  }

  [[nodiscard]] size_t end_of_number() const {
    if (at(position_) == '0' && std::string_view("bBoOxX").find(at(position_ + 1)) != kNotFound)
      return end_of_word(position_);
    size_t end = end_of_digits(position_);
    if (at(position_ - 1) == '.') return end;  // rows.0.1 is two subscripts
    if (at(end) == '.' && is_digit(at(end + 1))) end = end_of_digits(end + 1);
    const size_t exponent = end + (at(end + 1) == '-' || at(end + 1) == '+' ? 2 : 1);
    return (at(end) == 'e' || at(end) == 'E') && is_digit(at(exponent)) ? end_of_digits(exponent) : end;
  }

  void read_string() {
    const char quote = at(position_);
    std::string text;
    size_t end = position_ + 1;
    while (at(end) != quote) {
      if (end >= source_.size()) throw_at_line(line_, "a string is not closed");
      if (at(end) == '\\') {
        end = read_escape(end + 1, text);
      } else {
        text += source_[end++];
      }
    }
    emit(Kind::kString, text);
    advance_to(end + 1);
  }

  // Appends the meaning of what follows a backslash, and returns its end.
  size_t read_escape(size_t position, std::string& text) const {
    const char letter = at(position);
    if (letter == '\n') return position + 1;
    if (const size_t index = std::string_view("\\'\"abfnrtv").find(letter); index != kNotFound) {
      text += "\\'\"\a\b\f\n\r\t\v"[index];
      return position + 1;
    }
    const bool is_octal = letter >= '0' && letter <= '7';
    const size_t num_digits = is_octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (num_digits == 0) {
      text += '\\';
      return position;
    }
    const std::string_view digits = source_.substr(position + (is_octal ? 0 : 1), num_digits);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, is_octal ? 8 : 16).ptr;
    if ((!is_octal && end != digits.data() + num_digits) || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      throw_at_line(line_, "a string has an invalid escape");
    }
    engine::append_utf8(text, code);
    return static_cast<size_t>(end - source_.data());
  }

  std::string_view source_;
  size_t position_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(normalize_lines(source)).run(); }

std::string at_line(int line, std::string_view message) {
  return "line " + std::to_string(line) + ": " + std::string(message);
}

void throw_at_line(int line, std::string_view message) { throw server::TemplateError(at_line(line, message)); }

}  // namespace outrider::jinja
