// The string formats of JSON Schema, and those that pydantic and zod add.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace outrider::engine::grammar {

// A regular expression that matches only texts of the format. It leaves out a few rare ones, such as leap seconds, and
// is empty for a format that is only a hint. None for an unknown format.
[[nodiscard]] std::optional<std::string> format_regex(std::string_view format);

}  // namespace outrider::engine::grammar
