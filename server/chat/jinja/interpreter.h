// Runs a parsed template.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/chat/jinja/syntax.h"

namespace outrider::jinja {

struct Rendering {
  std::string text;
  std::vector<engine::ByteRange> input_ranges;
};

// The variables come from a function so that they are made, and destroyed, under the rendering's budget.
// Throws TemplateError.
[[nodiscard]] Rendering render(const Body& body, const std::function<Entries()>& make_variables,
                               const Limits& limits = {});

}  // namespace outrider::jinja
