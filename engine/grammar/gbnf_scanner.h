// The words of GBNF.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/grammar/char_set.h"

namespace outrider::engine::grammar {

// Every function that reads something throws GrammarError if it is not there.
class GbnfScanner {
 public:
  explicit GbnfScanner(std::string_view source);

  [[nodiscard]] size_t position() const { return position_; }
  [[nodiscard]] bool at_end() const { return position_ == source_.size(); }
  [[nodiscard]] bool at(char character) const { return !at_end() && source_[position_] == character; }
  [[nodiscard]] bool at_line_end() const { return at_end() || at('\r') || at('\n'); }
  [[nodiscard]] bool at_digit() const { return !at_end() && source_[position_] >= '0' && source_[position_] <= '9'; }
  [[nodiscard]] bool at_name() const;

  bool skip(std::string_view text);
  void expect(std::string_view text);
  // And comments.
  void skip_spaces(bool skips_lines);
  // Skips a | that comes next, on this line or a later one.
  bool skip_bar();

  std::string_view name();
  int integer();
  // These start after the opening character, and take the closing one.
  std::string literal();
  CharSet char_class();
  std::string token_spelling();

  [[noreturn]] void fail(const std::string& cause) const { fail_at(position_, cause); }
  [[noreturn]] void fail_at(size_t position, const std::string& cause) const;

 private:
  char32_t character();
  char32_t hex(int num_digits);

  std::string_view source_;
  size_t position_ = 0;
};

}  // namespace outrider::engine::grammar
