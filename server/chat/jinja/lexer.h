// A template's source to tokens, with trim_blocks and lstrip_blocks on, as transformers has them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,
    kPrintBegin,
    kPrintEnd,
    kTagBegin,
    kTagEnd,
    kName,
    kString,
    kNumber,
    kSymbol,
    kEnd
  };

  Kind kind = Kind::kEnd;
  std::string text;  // a string's has its escapes resolved
  int line = 0;
};

// The last token is kEnd. Throws TemplateError.
[[nodiscard]] std::vector<Token> tokenize(std::string_view source);

[[nodiscard]] std::string at_line(int line, std::string_view message);
[[noreturn]] void throw_at_line(int line, std::string_view message);

}  // namespace outrider::jinja
