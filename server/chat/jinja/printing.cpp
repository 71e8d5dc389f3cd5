#include "server/chat/jinja/printing.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "server/chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

// The shortest digits that read back exactly, with an exponent outside [1e-4, 1e16).
std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  const double magnitude = std::abs(number);
  const bool is_plain = magnitude == 0 || (magnitude >= 1e-4 && magnitude < 1e16);
  std::array<char, 32> buffer{};
  const auto format = is_plain ? std::chars_format::fixed : std::chars_format::scientific;
  std::string digits(buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), number, format).ptr);
  return is_plain && digits.find('.') == kNotFound ? digits + ".0" : digits;
}

std::string hex_escape(char letter, int num_digits, char32_t code) {
  std::array<char, 16> buffer{};
  std::snprintf(buffer.data(), buffer.size(), "\\%c%0*x", letter, num_digits, static_cast<unsigned>(code));
  return buffer.data();
}

// Escapes `code` if it is one of `specials`, with the letter at the same place in `letters`.
bool escape_with_letter(char32_t code, std::string_view specials, std::string_view letters, std::string& bytes) {
  const size_t index = code < 0x80 ? specials.find(static_cast<char>(code)) : kNotFound;
  if (index != kNotFound) bytes = {'\\', letters[index]};
  return index != kNotFound;
}

void append_string_repr(Text& out, const Text& text) {
  const bool prefers_double = text.view().find('\'') != kNotFound && text.view().find('"') == kNotFound;
  const std::string quote = prefers_double ? "\"" : "'";
  const std::string specials = "\\\n\r\t" + quote;
  const std::string letters = "\\nrt" + quote;
  out.append(quote).append(rewrite_characters(text, [&](char32_t code, std::string& bytes) {
    if (escape_with_letter(code, specials, letters, bytes)) return;
    if (is_in_class(code, CharacterClass::kPrintable)) return;
    bytes = code < 0x100     ? hex_escape('x', 2, code)
            : code < 0x10000 ? hex_escape('u', 4, code)
                             : hex_escape('U', 8, code);
  }));
  out.append(quote);
}

void append_container_repr(Text& out, const Value& value) {
  const char* separator = "";
  if (value.is(Type::kDictionary)) {
    out.append("{");
    for (const auto& [key, item] : value.entries()) {
      append_repr(out.append(std::exchange(separator, ", ")), key);
      append_repr(out.append(": "), item);
    }
    out.append("}");
    return;
  }
  out.append(value.is_tuple() ? "(" : "[");
  for (const Value& item : value.items()) append_repr(out.append(std::exchange(separator, ", ")), item);
  out.append(!value.is_tuple() ? "]" : value.items().size() == 1 ? ",)" : ")");
}

class JsonWriter {
 public:
  JsonWriter(Text& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value) {
    Budget::spend(1);
    if (value.is_string()) {
      write_string(value.text());
    } else if (value.is(Type::kDictionary)) {
      write_dictionary(value.entries());
    } else if (value.is(SequenceKind::kList) || value.is_tuple()) {
      write_container("[", "]", value.items().size(), [&](size_t i) { write(value.items()[i]); });
    } else {
      out_.append(scalar(value));
    }
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Type::kNone)) return "null";
    if (value.is(Type::kBoolean)) return value.is_true() ? "true" : "false";
    if (value.is(Type::kInteger)) return std::to_string(value.integer());
    if (!value.is(Type::kFloat)) value.throw_expected("something that JSON can hold");
    const double number = value.number();
    return std::isfinite(number) ? float_repr(number)
           : std::isnan(number)  ? "NaN"
           : number > 0          ? "Infinity"
                                 : "-Infinity";
  }

  void write_string(const Text& text) {
    out_.append("\"").append(rewrite_characters(text, [&](char32_t code, std::string& bytes) {
      if (escape_with_letter(code, "\"\\\b\f\n\r\t", "\"\\bfnrt", bytes)) return;
      if (code >= 0x20 && (code < 0x7F || !style_.ensure_ascii)) return;
      bytes = code < 0x10000
                  ? hex_escape('u', 4, code)
                  : hex_escape('u', 4, 0xD7C0 + (code >> 10U)) + hex_escape('u', 4, 0xDC00 + (code & 0x3FFU));
    }));
    out_.append("\"");
  }

  void write_dictionary(Entries entries) {
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(),
                       [](const auto& a, const auto& b) { return compare(a.first, b.first) < 0; });
    }
    write_container("{", "}", entries.size(), [&](size_t i) {
      const auto& [key, value] = entries[i];
      write_string(key.is_string() ? key.text() : Text(scalar(key)));
      out_.append(style_.key_separator);
      write(value);
    });
  }

  void write_container(const char* open, const char* close, size_t size,
                       const std::function<void(size_t)>& write_item) {
    out_.append(open);
    ++depth_;
    for (size_t i = 0; i < size; ++i) {
      if (i > 0) out_.append(style_.item_separator);
      start_line();
      write_item(i);
    }
    --depth_;
    if (size > 0) start_line();
    out_.append(close);
  }

  void start_line() {
    if (style_.indent) out_.append("\n").append(repeat(*style_.indent, depth_));
  }

  Text& out_;
  const JsonStyle& style_;
  int depth_ = 0;
};

}  // namespace

void append_str(Text& out, const Value& value) {
  if (value.is_string()) {
    out.append(value.text());
  } else if (!value.is(Type::kUndefined)) {
    append_repr(out, value);
  }
}

void append_repr(Text& out, const Value& value) {
  Budget::spend(1);
  if (value.is(Type::kUndefined) || value.is(Type::kNone)) {
    out.append(value.is(Type::kNone) ? "None" : "Undefined");
  } else if (value.is(Type::kBoolean)) {
    out.append(value.is_true() ? "True" : "False");
  } else if (value.is_number()) {
    out.append(value.is_integral() ? std::to_string(value.integer()) : float_repr(value.number()));
  } else if (value.is_string()) {
    append_string_repr(out.append(value.is_markup() ? "Markup(" : ""), value.text());
    out.append(value.is_markup() ? ")" : "");
  } else if (value.is(Type::kObject) || value.is(SequenceKind::kGenerator)) {
    out.append("<").append(value.type_name()).append(">");  // Python adds an address
  } else {
    append_container_repr(out, value);
  }
}

Value to_string(const Value& value) {
  if (value.is_string()) return value;
  Text text;
  append_str(text, value);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style) {
  Text text;
  JsonWriter(text, style).write(value);
  return text;
}

}  // namespace outrider::jinja
