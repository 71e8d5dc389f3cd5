#include "server/chat/jinja/formatting.h"

#include <charconv>
#include <cmath>
#include <cstdio>

#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/printing.h"
#include "server/chat/jinja/strings.h"

namespace outrider::jinja {
namespace {

constexpr int kMaxPrecision = 500;

struct Specifier {
  Text fill{" "};
  std::optional<Alignment> alignment;
  bool pads_with_zeros = false;
  bool groups_thousands = false;
  char plus_sign = 0;  // what a number that is not negative begins with
  int width = 0;
  std::optional<int> precision;
  char type = 0;
};

// Removes and returns the first byte if it is one of `choices`; otherwise gives 0.
char take(std::string_view& rest, std::string_view choices) {
  if (rest.empty() || choices.find(rest[0]) == kNotFound) return 0;
  return std::exchange(rest, rest.substr(1))[0];
}

int take_number(std::string_view& rest) {
  int number = 0;
  if (rest.starts_with('-')) return 0;
  rest.remove_prefix(
      static_cast<size_t>(std::from_chars(rest.data(), rest.data() + rest.size(), number).ptr - rest.data()));
  return number;
}

std::string magnitude_digits(const Value& value, const Specifier& specifier) {
  const char type = specifier.type != 0 ? specifier.type : value.is_integral() ? 'd' : 'g';
  if (specifier.precision > kMaxPrecision) throw RenderError("the precision is too large");
  std::array<char, 2 * kMaxPrecision> buffer{};
  if (std::string_view("eEfFgG").find(type) != kNotFound) {
    const double magnitude = std::abs(value.number());
    if (specifier.type == 0 && !specifier.precision) return std::string(to_string(magnitude).view());
    const std::string format = std::string("%.*") + type;
    std::snprintf(buffer.data(), buffer.size(), format.c_str(), specifier.precision.value_or(6), magnitude);
    return buffer.data();
  }
  const auto bits = static_cast<uint64_t>(value.integer());
  const int base = type == 'b' ? 2 : type == 'o' ? 8 : type == 'x' || type == 'X' ? 16 : 10;
  std::to_chars(buffer.data(), buffer.data() + buffer.size(), value.integer() < 0 ? 0 - bits : bits, base);
  return type == 'X' ? std::string(change_case(Text(buffer.data()), LetterCase::kUpper).view()) : buffer.data();
}

Text format_number(const Value& value, const Specifier& specifier) {
  std::string digits = magnitude_digits(value, specifier);
  if (specifier.groups_thousands) {
    for (size_t end = std::min(digits.find_first_not_of("0123456789"), digits.size()); end > 3;)
      digits.insert(end -= 3, ",");
  }
  Text text(std::signbit(value.number()) ? "-"
            : specifier.plus_sign == '+' ? "+"
            : specifier.plus_sign == ' ' ? " "
                                         : "");
  const bool pads = specifier.pads_with_zeros && !specifier.alignment;
  text.append(pad(Text(digits), pads ? specifier.width - std::ssize(text) : 0, Alignment::kRight, Text("0")));
  return pad(text, specifier.width, specifier.alignment.value_or(Alignment::kRight), specifier.fill);
}

Text format_text(const Text& text, const Specifier& specifier, Alignment by_default) {
  const size_t end = specifier.precision ? position_of_character(text.view(), *specifier.precision) : text.size();
  return pad(text.part(0, end), specifier.width, specifier.alignment.value_or(by_default), specifier.fill);
}

Value repr_of(const Value& value) {
  Text text;
  append_repr(text, value);
  return text;
}

Specifier take_percent_specifier(std::string_view& rest) {
  Specifier specifier;
  while (const char flag = take(rest, "-+ 0")) {
    if (flag == '-') specifier.alignment = Alignment::kLeft;
    if (flag == '0') specifier.pads_with_zeros = true;
    if (flag == '+' || flag == ' ') specifier.plus_sign = flag;
  }
  specifier.width = take_number(rest);
  if (take(rest, ".") != 0) specifier.precision = take_number(rest);
  specifier.type = take(rest, "srdiuoxXeEfFgG");
  if (specifier.type == 0) throw RenderError("unsupported % format");
  return specifier;
}

Text format_percent_field(const Value& value, const Specifier& specifier) {
  if (specifier.type == 's' || specifier.type == 'r') {
    return format_text((specifier.type == 's' ? to_string(value) : repr_of(value)).text(), specifier,
                       Alignment::kRight);
  }
  if (!value.is(Value::Type::kFloat) || std::string_view("diu").find(specifier.type) == kNotFound) {
    return format_number(value, specifier);
  }
  Specifier whole = specifier;
  whole.type = 'f';
  whole.precision = 0;
  return format_number(std::trunc(value.number()) + 0.0, whole);  // adding zero drops the sign of -0
}

Specifier parse_brace_specifier(const Text& text) {
  Specifier specifier;
  std::string_view rest = text.view();
  const size_t num_fill_bytes = position_of_character(rest, 1);
  if (rest.find_first_of("<>^", num_fill_bytes) == num_fill_bytes) {
    specifier.fill = text.part(0, num_fill_bytes);
    rest.remove_prefix(num_fill_bytes);
  }
  if (const char align = take(rest, "<>^")) {
    specifier.alignment = align == '<' ? Alignment::kLeft : align == '>' ? Alignment::kRight : Alignment::kCenterFormat;
  }
  specifier.plus_sign = take(rest, "+- ");
  specifier.pads_with_zeros = take(rest, "0") != 0;
  if (specifier.pads_with_zeros) specifier.fill = Text("0");
  specifier.width = take_number(rest);
  specifier.groups_thousands = take(rest, ",") != 0;
  if (take(rest, ".") != 0) specifier.precision = take_number(rest);
  specifier.type = take(rest, "sdboxXeEfFgG");
  if (!rest.empty()) throw RenderError("unsupported format specifier");
  return specifier;
}

// A field's .attribute and [key] parts.
Value follow_steps(Value value, std::string_view steps) {
  while (const char opener = take(steps, ".[")) {
    const std::string_view key = steps.substr(0, steps.find_first_of(opener == '.' ? ".[" : "]"));
    steps.remove_prefix(key.size());
    take(steps, "]");
    std::string_view rest = key;
    const int index = take_number(rest);
    value = opener == '.' ? get_attribute(value, Value::string(key))
                          : get_item(value, rest.empty() ? Value(index) : Value::string(key));
  }
  return value;
}

// `field` is what stands between the braces: name!conversion:specifier.
Text format_brace_field(const Text& field, const Arguments& arguments, size_t& next_index) {
  const size_t colon = std::min(field.view().find(':'), field.size());
  const std::string_view head = field.view().substr(0, colon);
  const std::string_view path = head.substr(0, head.find('!'));
  std::string_view name = path.substr(0, path.find_first_of(".["));
  const std::string_view steps = path.substr(name.size());
  const size_t index = name.empty() ? next_index++ : static_cast<size_t>(take_number(name));
  const Value* argument = !name.empty()                         ? find_entry(arguments.keywords, Value::string(name))
                          : index < arguments.positional.size() ? &arguments.positional[index]
                                                                : nullptr;
  if (argument == nullptr) throw RenderError("the format has a field with no argument");
  const Value part = follow_steps(*argument, steps);
  const Value value = head.ends_with("!r") ? repr_of(part) : head.ends_with("!s") ? to_string(part) : part;
  if (colon + 1 >= field.size()) return to_string(value).text();
  const Specifier specifier = parse_brace_specifier(field.part(colon + 1, field.size()));
  return value.is_number() ? format_number(value, specifier) : format_text(value.text(), specifier, Alignment::kLeft);
}

}  // namespace

Text format_with_percent(const Text& format, const Value& values) {
  Budget::spend_on_characters(format.size());
  const List positional = values.is_tuple() ? values.items() : List(1, values);
  size_t next_index = 0;
  Text result;
  size_t position = 0;
  for (size_t percent = 0; (percent = format.view().find('%', position)) != kNotFound;) {
    result.append(format, position, percent);
    std::string_view rest = format.view().substr(percent + 1);
    if (take(rest, "%") != 0) {
      result.append(format, percent, percent + 1);
    } else {
      const Value* value = nullptr;
      if (const size_t close = rest.starts_with('(') ? rest.find(')') : kNotFound; close != kNotFound) {
        value = find_entry(values.entries(), Value::string(rest.substr(1, close - 1)));
        rest.remove_prefix(close + 1);
      } else if (next_index < positional.size()) {
        value = &positional[next_index++];
      }
      if (value == nullptr) throw RenderError("the format has a field with no argument");
      result.append(format_percent_field(*value, take_percent_specifier(rest)));
    }
    position = format.size() - rest.size();
  }
  if (next_index < positional.size() && !values.is(Value::Type::kDictionary)) throw RenderError("too many arguments");
  result.append(format, position, format.size());
  return result;
}

Text format_with_braces(const Text& format, const Arguments& arguments) {
  Budget::spend_on_characters(format.size());
  const std::string_view source = format.view();
  size_t next_index = 0;
  Text result;
  size_t position = 0;
  for (size_t brace = 0; (brace = source.find_first_of("{}", position)) != kNotFound;) {
    if (brace + 1 < source.size() && source[brace + 1] == source[brace]) {
      result.append(format, position, brace + 1);
      position = brace + 2;
      continue;
    }
    const size_t close = source.find('}', brace);
    if (close == kNotFound || close == brace) throw RenderError("the format has an unmatched brace");
    result.append(format, position, brace)
        .append(format_brace_field(format.part(brace + 1, close), arguments, next_index));
    position = close + 1;
  }
  result.append(format, position, format.size());
  return result;
}

}  // namespace outrider::jinja
