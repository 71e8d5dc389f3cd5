// The shapes that a reply can be held to.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace outrider::engine {

// How a value that fits a JSON Schema is written.
enum class Notation : uint8_t {
  kJson,
  // An object's members, each as "<parameter=KEY>\nVALUE\n</parameter>\n", with strings raw and other values as JSON.
  kXmlParameters,
  // JSON without spaces, with bare keys, and with strings unescaped between two <|"|>.
  kGemma,
};

// A set of byte strings. A control token counts as its spelling, but only where a literal or a notation spells it.
struct Pattern {
  enum class Kind : uint8_t { kLiteral, kFreeText, kValue, kGbnf, kSequence, kChoice, kRepeat };
  static constexpr int kUnbounded = -1;

  Kind kind = Kind::kLiteral;
  std::string text;                   // the literal, the schema as JSON, or the grammar
  std::vector<std::string> excluded;  // from free text
  Notation notation = Notation::kJson;
  // A schema feature that cannot be enforced is refused. Tools that are not `strict` have it left out instead.
  bool is_strict = true;
  std::vector<Pattern> parts;
  int min_count = 0;
  int max_count = kUnbounded;

  static Pattern literal(std::string text) { return {.text = std::move(text)}; }
  // Any text, perhaps none, that holds none of the markers. So once a marker is written, it began what comes next.
  static Pattern free_text(std::vector<std::string> markers) {
    return {.kind = Kind::kFreeText, .excluded = std::move(markers)};
  }
  static Pattern value(std::string schema, Notation notation = Notation::kJson, bool is_strict = true) {
    return {.kind = Kind::kValue, .text = std::move(schema), .notation = notation, .is_strict = is_strict};
  }
  static Pattern gbnf(std::string grammar) { return {.kind = Kind::kGbnf, .text = std::move(grammar)}; }
  static Pattern sequence(std::vector<Pattern> parts) { return {.kind = Kind::kSequence, .parts = std::move(parts)}; }
  static Pattern choice(std::vector<Pattern> parts) { return {.kind = Kind::kChoice, .parts = std::move(parts)}; }
  static Pattern repeat(Pattern part, int min_count, int max_count = kUnbounded) {
    return {.kind = Kind::kRepeat, .parts = {std::move(part)}, .min_count = min_count, .max_count = max_count};
  }
};

}  // namespace outrider::engine
