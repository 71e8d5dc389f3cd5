// Which web pages a browser may let use the API.
#pragma once

#include <string>
#include <vector>

#include "server/http/handler.h"

namespace outrider::server {

class Cors {
 public:
  // Each is an origin, or "*" for any. With none, CORS is off.
  explicit Cors(std::vector<std::string> origins);

  [[nodiscard]] bool is_preflight(const http::Request& request) const;
  [[nodiscard]] bool allows(const http::Request& request) const;
  // For every response.
  [[nodiscard]] http::Headers headers(const http::Request& request) const;
  [[nodiscard]] static http::Response accept_preflight(const http::Request& request);

 private:
  [[nodiscard]] bool lists(std::string_view origin) const;

  std::vector<std::string> origins_;
};

}  // namespace outrider::server
