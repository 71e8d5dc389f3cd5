// The templates that --chat-template can name, as in llama-server.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace outrider::config {

// Its Jinja source.
[[nodiscard]] std::optional<std::string> named_template(std::string_view name);
// All of them, with commas between.
[[nodiscard]] std::string template_names();

}  // namespace outrider::config
