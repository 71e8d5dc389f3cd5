// Filters of strings, numbers and single values.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/formatting.h"
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/printing.h"

namespace outrider::jinja {
namespace {

using Type = Value::Type;

// A width in spaces, or the text itself.
Text indentation(const Value& width) { return width.is_string() ? width.text() : repeat(Text(" "), width.integer()); }

// transformers' own, which is json.dumps, rather than Jinja's, which sorts keys and escapes HTML.
Value tojson(const Value& value, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  JsonStyle style{.ensure_ascii = is_true(ensure_ascii), .sort_keys = is_true(sort_keys)};
  if (is_given(indent)) {
    style.indent = indentation(*indent);
    style.item_separator = Text(",");
  }
  if (is_given(separators)) {
    style.item_separator = get_item(*separators, 0).text();
    style.key_separator = get_item(*separators, 1).text();
  }
  return to_json(value, style);
}

Value default_filter(const Value& value, const Arguments& arguments) {
  const auto [fallback, also_if_false] = arguments.bind({"default_value", "boolean"});
  const bool is_missing = value.is(Type::kUndefined) || (is_true(also_if_false) && !value.is_true());
  return is_missing ? fallback.value_or(Text()) : value;
}

Value attr(const Value& value, const Arguments& arguments) {
  value.require_defined();
  const Value name = arguments.only("name");
  return find_attribute(value, name).value_or(Value::missing(name));
}

Value string(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return to_string(value);
}

Value safe(const Value& value, const Arguments& arguments) {
  return {string(value, arguments).text(), /*is_markup=*/true};
}
Value forceescape(const Value& value, const Arguments& arguments) {
  return {escape_html(string(value, arguments).text()), /*is_markup=*/true};
}
Value escape(const Value& value, const Arguments& arguments) {
  return value.is_markup() ? value : forceescape(value, arguments);
}
Value trim(const Value& value, const Arguments& arguments) { return strip(to_string(value), arguments, Sides::kBoth); }

template <LetterCase kCase>
Value case_filter(const Value& value, const Arguments& arguments) {
  return {change_case(string(value, arguments).text(), kCase), value.is_markup()};
}

Value replace_filter(const Value& value, const Arguments& arguments) {
  const auto [old_part, new_part, count] = arguments.bind({"old", "new", "count"}, 2);
  return replace(to_string(value), to_string(*old_part), to_string(*new_part), count);
}

Value center(const Value& value, const Arguments& arguments) {
  return pad(to_string(value).text(), arguments.bind({"width"})[0].value_or(80).integer(), Alignment::kCenterMethod,
             Text(" "));
}

Value format(const Value& value, const Arguments& arguments) {
  const Value values =
      arguments.keywords.empty() ? Value(arguments.positional, SequenceKind::kTuple) : Value(arguments.keywords);
  return format_with_percent(to_string(value).text(), values);
}

Value indent(const Value& value, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.bind({"width", "first", "blank"});
  const Text prefix = indentation(width.value_or(4));
  const MeteredVector<Text> lines = split_lines(Text(value.text()).append("\n"), /*keep_ends=*/false);
  Text result;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) result.append("\n");
    if (i == 0 ? is_true(first) : is_true(blank) || !lines[i].empty()) result.append(prefix);
    result.append(lines[i]);
  }
  return {std::move(result), value.is_markup()};
}

Value truncate(const Value& value, const Arguments& arguments) {
  const auto [length, cut_words, end, leeway] = arguments.bind({"length", "killwords", "end", "leeway"});
  const Value ellipsis = end.value_or(Value::string("..."));
  const Value max_length = length.value_or(255);
  if (max_length.integer() < static_cast<int64_t>(ellipsis.length()))
    throw RenderError("the length is less than the ending's");
  if (compare(value.length(), apply_operator(Operator::kAdd, max_length, is_given(leeway) ? *leeway : Value(5))) <= 0)
    return value;
  size_t num_bytes = position_of_character(value.view(), max_length.integer() - ellipsis.length());
  if (!is_true(cut_words)) num_bytes = std::min(num_bytes, value.view().substr(0, num_bytes).rfind(' '));
  return value.text().part(0, num_bytes).append(ellipsis.text());
}

Value wordcount(const Value& value, const Arguments& arguments) {
  int64_t num_words = 0;
  bool in_word = false;
  for_each_character(string(value, arguments).view(), [&](char32_t code, size_t, size_t) {
    const bool was_in_word = std::exchange(in_word, code == '_' || is_in_class(code, CharacterClass::kLetterOrDigit));
    if (in_word && !was_in_word) ++num_words;
  });
  return num_words;
}

// Python allows surrounding whitespace, a plus sign and underscores.
template <typename Number, typename... Base>
std::optional<Number> parse_number(std::string_view text, Base... base) {
  Budget::spend_on_characters(text.size());
  const auto [begin, end] = stripped_range(text, Sides::kBoth);
  std::string digits(text.substr(begin, end - begin));
  if (digits.starts_with('_') || digits.ends_with('_')) return std::nullopt;
  std::erase(digits, '_');
  if (digits.starts_with('+')) digits.erase(0, 1);
  Number number{};
  const auto [stop, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
  return error == std::errc() && stop == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_float(const Value& value) {
  value.require_defined();
  if (value.is_string()) return parse_number<double>(value.view());
  return value.is_number() ? std::optional(value.number()) : std::nullopt;
}

Value float_filter(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.bind({"default"});
  const std::optional<double> number = as_float(value);
  return number ? Value(*number) : fallback.value_or(0.0);
}

Value int_filter(const Value& value, const Arguments& arguments) {
  const auto [fallback, base_argument] = arguments.bind({"default", "base"});
  if (value.is_integral()) return value.integer();
  const int64_t base = base_argument.value_or(10).integer();
  if (value.is_string() && base >= 2 && base <= 36) {
    std::string_view digits = value.view();
    const char* prefix = base == 2 ? "0b" : base == 8 ? "0o" : base == 16 ? "0x" : nullptr;
    if (prefix != nullptr && digits.starts_with(prefix)) digits.remove_prefix(2);
    if (const auto integer = parse_number<int64_t>(digits, static_cast<int>(base))) return *integer;
  }
  const std::optional<double> number = as_float(value);
  if (!number || !std::isfinite(*number)) return fallback.value_or(0);
  if (std::abs(*number) >= 0x1p63) throw RenderError("an integer overflows");
  return static_cast<int64_t>(*number);
}

Value abs(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return std::signbit(value.number()) ? negate(value) : apply_operator(Operator::kAdd, value, 0);
}

Value round(const Value& value, const Arguments& arguments) {
  const auto [precision, method_argument] = arguments.bind({"precision", "method"});
  const int64_t num_digits = std::clamp<int64_t>(precision.value_or(0).integer(), -300, 300);
  const std::string_view method = method_argument ? method_argument->view() : "common";
  const double scale = std::pow(10.0, static_cast<double>(num_digits));
  if (method == "ceil") return std::ceil(value.number() * scale) / scale + 0.0;  // adding zero drops the sign of -0
  if (method == "floor") return std::floor(value.number() * scale) / scale + 0.0;
  if (method != "common") throw RenderError("the method must be common, ceil or floor");
  if (num_digits < 0) {
    const double unit = std::pow(10.0, static_cast<double>(-num_digits));
    const Value rounded = std::nearbyint(value.number() / unit) * unit;
    return value.is_integral() ? int_filter(rounded, {}) : rounded;
  }
  if (value.is_integral()) return value.integer();
  // Through decimal digits, since scaling would round twice.
  return float_filter(format_with_percent(Text("%." + std::to_string(num_digits) + "f"), value.number()), {});
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", abs},
    {"attr", attr},
    {"capitalize", case_filter<LetterCase::kCapitalized>},
    {"center", center},
    {"d", default_filter},
    {"default", default_filter},
    {"e", escape},
    {"escape", escape},
    {"float", float_filter},
    {"forceescape", forceescape},
    {"format", format},
    {"indent", indent},
    {"int", int_filter},
    {"lower", case_filter<LetterCase::kLower>},
    {"replace", replace_filter},
    {"round", round},
    {"safe", safe},
    {"string", string},
    {"title", case_filter<LetterCase::kTitleFilter>},
    {"tojson", tojson},
    {"trim", trim},
    {"truncate", truncate},
    {"upper", case_filter<LetterCase::kUpper>},
    {"wordcount", wordcount},
};

}  // namespace

Builtin find_filter(std::string_view name) {
  if (const Builtin filter = find_builtin(kFilters, name)) return filter;
  if (const Builtin filter = find_sequence_filter(name)) return filter;
  return find_rare_filter(name);
}

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Budget::Level level;
  const Builtin filter = find_filter(name);
  if (filter == nullptr) throw RenderError("there is no filter named '" + std::string(name) + "'");
  return filter(subject, arguments);
}

}  // namespace outrider::jinja
