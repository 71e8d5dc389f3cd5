// Who may use the API.
#pragma once

#include <string>
#include <vector>

#include "server/http/handler.h"

namespace outrider::server::http {

// Whether the request bears one of the keys, as `Authorization: Bearer K` or `X-Api-Key: K`. The time that this takes
// says nothing of a key's bytes or length.
[[nodiscard]] bool has_api_key(const Request& request, const std::vector<std::string>& keys);

}  // namespace outrider::server::http
