// All that faces the clients, put together as the settings say.
#pragma once

#include <optional>
#include <string>

#include "config/server_settings.h"
#include "server/http/server.h"
#include "server/http/tls.h"
#include "server/service/router.h"

namespace outrider::server {

struct Front {
  // Reads keys and certificates, and listens. Make it before any other thread. Throws std::runtime_error, fit to show.
  explicit Front(const config::ServerSettings& settings);

  api::Router router;
  std::optional<http::Tls> tls;
  std::string url;  // of the first socket
  std::optional<http::Server> server;
};

}  // namespace outrider::server
