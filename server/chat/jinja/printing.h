// Values as text, spelled as Python spells them.
#pragma once

#include <optional>

#include "server/chat/jinja/value.h"

namespace outrider::jinja {

// str() and repr().
void append_str(Text& out, const Value& value);
void append_repr(Text& out, const Value& value);
// A string is returned as it is, markup included.
[[nodiscard]] Value to_string(const Value& value);

// The parameters of json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator{", "};
  Text key_separator{": "};
};
[[nodiscard]] Text to_json(const Value& value, const JsonStyle& style);

}  // namespace outrider::jinja
