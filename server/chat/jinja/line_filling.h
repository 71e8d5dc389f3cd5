// Text laid out to a width, as by Python's textwrap and pprint.
#pragma once

#include <cstdint>

#include "server/chat/jinja/value.h"

namespace outrider::jinja {

struct WrapStyle {
  int64_t width = 0;  // in characters
  bool breaks_long_words = true;
  bool breaks_at_hyphens = true;
};

// The lines of one paragraph.
[[nodiscard]] List wrap(const Text& paragraph, const WrapStyle& style);

[[nodiscard]] Text pretty_print(const Value& value);

}  // namespace outrider::jinja
