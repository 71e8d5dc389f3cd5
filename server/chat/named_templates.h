// The templates that --chat-template can name, as in llama-server.
#pragma once

#include <string>
#include <string_view>

namespace outrider::server {

// The source for what the operator gave: a name, or Jinja. Throws TemplateError for an unknown name.
[[nodiscard]] std::string resolve_template(std::string_view name_or_source);

}  // namespace outrider::server
