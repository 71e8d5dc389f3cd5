// One GET request to the hub, over libcurl.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "server/hub/hub_settings.h"

namespace outrider::hub {

// The connection failed or the hub is in trouble, so the same request may work later.
class TransientError : public HubError {
 public:
  using HubError::HubError;
};

// The hub answered 404.
class NotFoundError : public HubError {
 public:
  using HubError::HubError;
};

struct HttpRequest {
  std::string target;  // the path and query, after the endpoint
  int timeout_s = 0;   // the longest silence
  uint64_t first_byte = 0;
  // Gets a successful reply's body piece by piece, with each piece's place in the whole. A server that ignores
  // `first_byte` starts again at zero. What this throws ends the request and reaches the caller.
  std::function<void(uint64_t offset, std::string_view piece)> on_data;
};

// Follows redirects, but gives the token to the endpoint's own host and port alone. Returns the Link header.
// Throws TransientError, or HubError if the hub refuses.
std::string http_get(const HubSettings& settings, const HttpRequest& request);

// Percent-encodes all but the slashes.
std::string escape_path(std::string_view path);

}  // namespace outrider::hub
