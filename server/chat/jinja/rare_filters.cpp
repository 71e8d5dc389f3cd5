// Filters that Jinja has for web pages and reports.
#include <charconv>
#include <random>

#include "server/chat/jinja/builtins.h"
#include "server/chat/jinja/formatting.h"
#include "server/chat/jinja/line_filling.h"
#include "server/chat/jinja/operators.h"
#include "server/chat/jinja/printing.h"

namespace outrider::jinja {
namespace {

Value filesizeformat(const Value& value, const Arguments& arguments) {
  const bool is_binary = is_true(arguments.bind({"binary"})[0]);
  const double num_bytes = apply_filter("float", value, {.positional = List(1, Value::none())}).number();
  const double base = is_binary ? 1024 : 1000;
  if (num_bytes == 1) return Value::string("1 Byte");
  if (num_bytes < base) return format_with_percent(Text("%d Bytes"), num_bytes);
  const std::string_view prefixes = is_binary ? "KMGTPEZY" : "kMGTPEZY";
  size_t index = 0;
  double unit = base * base;
  for (; num_bytes >= unit && index + 1 < prefixes.size(); ++index) unit *= base;
  return format_with_percent(Text("%.1f "), base * num_bytes / unit)
      .append(prefixes.substr(index, 1))
      .append(is_binary ? "iB" : "B");
}

Value pprint(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  return pretty_print(value);
}

Value random_item(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  std::random_device source;
  return value.length() == 0 ? Value() : get_item(value, source() % value.length());
}

// What stands between & and ;. Zero if it is unknown.
char32_t entity_code(std::string_view name) {
  constexpr std::pair<std::string_view, char32_t> kNamed[] = {{"amp", '&'},  {"lt", '<'},    {"gt", '>'},
                                                              {"quot", '"'}, {"apos", '\''}, {"nbsp", 0xA0}};
  for (const auto& [known, code] : kNamed) {
    if (name == known) return code;
  }
  if (!name.starts_with('#')) return 0;
  const bool is_hex = name.starts_with("#x") || name.starts_with("#X");
  name.remove_prefix(is_hex ? 2 : 1);
  uint32_t code = 0;
  if (std::from_chars(name.begin(), name.end(), code, is_hex ? 16 : 10).ptr != name.end()) return 0;
  return code > 0x10FFFF || (code >= 0xD800 && code < 0xE000) ? 0xFFFD : code;
}

Text unescape_html(const Text& text) {
  constexpr size_t kMaxEntityBytes = 12;
  Text result;
  size_t num_copied = 0;
  for (size_t begin = 0; (begin = find(text.view(), "&", begin)) != kNotFound; ++begin) {
    const size_t num_name_bytes = text.view().substr(begin + 1, kMaxEntityBytes).find(';');
    const char32_t code = num_name_bytes == kNotFound ? 0 : entity_code(text.view().substr(begin + 1, num_name_bytes));
    if (code == 0) continue;
    result.append(text, num_copied, begin).append(character_of(code), /*is_input=*/!text.input_ranges().empty());
    num_copied = begin + num_name_bytes + 2;
  }
  return result.append(text, num_copied, text.size());
}

Value striptags(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  const Text text = to_string(value).text();
  Text bare;
  size_t position = 0;
  for (size_t begin = 0; (begin = find(text.view(), "<", position)) != kNotFound;) {
    const bool is_comment = text.view().substr(begin).starts_with("<!--");
    const size_t end = is_comment ? find(text.view(), "-->", begin + 4) : find(text.view(), ">", begin);
    if (end == kNotFound) break;
    bare.append(text, position, begin);
    position = end + (is_comment ? 3 : 1);
  }
  const MeteredVector<Text> words = split(bare.append(text, position, text.size()), nullptr, -1);
  return unescape_html(join(List(words.begin(), words.end()), Text(" ")).text());
}

Text url_quote(const Value& value, bool is_in_query) {
  return rewrite_characters(to_string(value).text(), [&](char32_t code, std::string& bytes) {
    const bool is_plain = code < 0x80 && (is_in_class(code, CharacterClass::kLetterOrDigit) ||
                                          std::string_view("_.-~").find(bytes[0]) != kNotFound);
    if (is_plain || (code == '/' && !is_in_query)) return;
    for (const char byte : std::exchange(bytes, {})) {
      bytes += format_with_percent(Text("%%%02X"), static_cast<unsigned char>(byte)).view();
    }
    if (code == ' ' && is_in_query) bytes = "+";
  });
}

Value urlencode(const Value& value, const Arguments& arguments) {
  arguments.expect_none();
  const bool is_dictionary = value.is(Value::Type::kDictionary);
  if (!is_dictionary && !value.is(Value::Type::kSequence)) return url_quote(value, /*is_in_query=*/false);
  List fields = is_dictionary ? item_pairs(value) : value.iterated().items();
  for (Value& field : fields) {
    const List pair = field.iterated().items();
    if (pair.size() != 2) throw RenderError("expected pairs of a key and a value");
    field = url_quote(pair[0], /*is_in_query=*/true).append("=").append(url_quote(pair[1], /*is_in_query=*/true));
  }
  return join(fields, Text("&"));
}

Value wordwrap(const Value& value, const Arguments& arguments) {
  const auto [width, breaks_words, separator, breaks_at_hyphens] =
      arguments.bind({"width", "break_long_words", "wrapstring", "break_on_hyphens"});
  const WrapStyle style{.width = width.value_or(79).integer(),
                        .breaks_long_words = breaks_words.value_or(true).is_true(),
                        .breaks_at_hyphens = breaks_at_hyphens.value_or(true).is_true()};
  const Text line_end = is_given(separator) ? separator->text() : Text("\n");
  List paragraphs;
  for (const Text& line : split_lines(value.text(), /*keep_ends=*/false)) {
    paragraphs.push_back(join(wrap(line, style), line_end));
  }
  return join(paragraphs, line_end);
}

Value xmlattr(const Value& value, const Arguments& arguments) {
  const bool leads_with_space = arguments.bind({"autospace"})[0].value_or(true).is_true();
  Text result;
  for (const auto& [key, item] : value.entries()) {
    if (item.is(Value::Type::kNone) || item.is(Value::Type::kUndefined)) continue;
    if (key.view().find_first_of(" \t\n\r\f\v/>=") != kNotFound) throw RenderError("an attribute's name is invalid");
    if (leads_with_space || !result.empty()) result.append(" ");
    result.append(apply_filter("escape", key, {}).text()).append("=\"");
    result.append(apply_filter("escape", item, {}).text()).append("\"");
  }
  return result;
}

constexpr NamedBuiltin kRareFilters[] = {
    {"filesizeformat", filesizeformat}, {"pprint", pprint},     {"random", random_item}, {"striptags", striptags},
    {"urlencode", urlencode},           {"wordwrap", wordwrap}, {"xmlattr", xmlattr},
};

}  // namespace

Builtin find_rare_filter(std::string_view name) { return find_builtin(kRareFilters, name); }

}  // namespace outrider::jinja
