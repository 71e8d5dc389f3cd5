// Python's two languages of format strings.
#pragma once

#include "server/chat/jinja/value.h"

namespace outrider::jinja {

// format % values, where `values` is a tuple, a mapping or one value.
[[nodiscard]] Text format_with_percent(const Text& format, const Value& values);
// format.format(...)
[[nodiscard]] Text format_with_braces(const Text& format, const Arguments& arguments);

}  // namespace outrider::jinja
