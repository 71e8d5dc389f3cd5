#include "engine/grammar/schema_scalars.h"

#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "engine/formats/printable.h"
#include "engine/grammar/formats.h"
#include "engine/grammar/numbers.h"
#include "engine/grammar/regex.h"
#include "engine/grammar/schema_keywords.h"

namespace outrider::engine::grammar {
namespace {

// Draft 4 makes a bound exclusive with a flag beside it.
bool has_exclusive_flag(const JsonNode& bound) {
  const JsonNode* flag = bound.parent->find(bound.key == "minimum" ? "exclusiveMinimum" : "exclusiveMaximum");
  return flag != nullptr && flag->is_true();
}

Automaton numbers_within(const JsonNode& bound, bool is_integer, WorkLimit& work) {
  const bool is_lower = bound.key.ends_with("inimum");
  const Relation inclusive = is_lower ? Relation::kAtLeast : Relation::kAtMost;
  if (!bound.key.starts_with("exclusive") && !has_exclusive_flag(bound)) {
    return numbers_that_are(inclusive, bound.text, work);
  }
  if (is_integer) return numbers_that_are(is_lower ? Relation::kAbove : Relation::kBelow, bound.text, work);
  // A client reads a double, and would round 0.99999999999999999 up to a bound of 1.
  const double farthest = is_lower ? std::numeric_limits<double>::max() : std::numeric_limits<double>::lowest();
  return numbers_that_are(inclusive, to_decimal(std::nextafter(bound.number, farthest)), work);
}

}  // namespace

Automaton string_texts(const Shape& shape, Automaton within, SchemaReader& reader, WorkLimit& work) {
  for (const JsonNode* pattern : shape.all("pattern")) {
    reader.enforce(*pattern, [&] { within = intersection(within, texts_matching(pattern->text, work), work); });
  }
  for (const JsonNode* format : shape.all("format")) {
    const std::optional<std::string> regex = format_regex(format->text);
    // zod defines formats of its own, each by a pattern beside it.
    if (!regex && !shape.has("pattern"))
      reader.refuse(*format, "the format " + printable(format->text) + " is unknown");
    if (!regex || regex->empty()) continue;
    reader.enforce(*format, [&] { within = intersection(within, texts_matching(*regex, work), work); });
  }
  if (const int min_length = shape.min_count("minLength"); min_length > 0) {
    reader.enforce(*shape.all("minLength").front(),
                   [&] { within = intersection(within, texts_of_at_least(min_length, work), work); });
  }
  return within;
}

Automaton number_texts(const Shape& shape, SchemaReader& reader, WorkLimit& work) {
  const bool is_integer = (shape.types & kFractionType) == 0;
  const bool is_free = scalar_signature(shape, kNumberTypes).empty();
  const NumberSyntax fraction_syntax = is_free ? NumberSyntax::kScientific : NumberSyntax::kDecimal;
  Automaton texts = number_texts(is_integer ? NumberSyntax::kInteger : fraction_syntax);
  for (const char* name : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
    for (const JsonNode* bound : shape.all(name)) {
      if (bound->type == kBooleanType) continue;
      reader.enforce(*bound, [&] { texts = intersection(texts, numbers_within(*bound, is_integer, work), work); });
    }
  }
  for (const JsonNode* factor : shape.all("multipleOf")) {
    reader.enforce(*factor, [&] { texts = intersection(texts, multiples_of(factor->text, work), work); });
  }
  return texts;
}

std::string scalar_signature(const Shape& shape, uint8_t types) {
  std::string signature;
  for (const auto& [name, nodes] : shape.keywords) {
    if (find_keyword(name)->types != types) continue;
    for (const JsonNode* keyword : nodes) signature.append(name).append(keyword->identity());
  }
  return signature;
}

JsonNodes scalar_values(const Shape& shape, const Automaton& strings_within, SchemaReader& reader, WorkLimit& work) {
  const Automaton strings =
      (shape.types & kStringType) == 0 ? any_text() : string_texts(shape, strings_within, reader, work);
  const bool limits_numbers = (shape.types & kNumberTypes) != 0 && !scalar_signature(shape, kNumberTypes).empty();
  const Automaton numbers = limits_numbers ? number_texts(shape, reader, work) : any_text();
  const int max_length = shape.max_count("maxLength");
  const auto fits = [&](const JsonNode& value) {
    if ((value.type & kNumberTypes) != 0) return numbers.matches(value.text);
    if (value.type != kStringType) return value.type == kNullType || value.type == kBooleanType;
    return strings.matches(value.text) &&
           (max_length == Pattern::kUnbounded || std::ssize(to_characters(value.text)) <= max_length);
  };
  JsonNodes values;
  for (const auto& [identity, value] : *shape.values) {
    if (fits(*value)) values.push_back(value);
  }
  return values;
}

}  // namespace outrider::engine::grammar
