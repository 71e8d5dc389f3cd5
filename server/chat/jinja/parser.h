#pragma once

#include <string_view>

#include "server/chat/jinja/syntax.h"

namespace outrider::jinja {

// Throws TemplateError, with the line. Unknown filters and tests are errors only when they run, as a template may try
// one in a branch that it does not take.
[[nodiscard]] Body parse(std::string_view source);

}  // namespace outrider::jinja
