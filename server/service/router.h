// From an HTTP request to its route, past the checks that all routes share.
#pragma once

#include <string>
#include <string_view>

#include "config/server_settings.h"
#include "server/http/handler.h"
#include "server/service/api_keys.h"
#include "server/service/cors.h"
#include "server/service/health.h"

namespace outrider::server::api {

struct Route;

class Router final : public http::Handler {
 public:
  // Throws std::runtime_error, fit to show, if the keys cannot be read.
  explicit Router(const config::ServerSettings& settings);

  // Until this is called all but the web page answers 503. The service must outlive the HTTP server.
  void start_serving(const Service& service) { health_.service = &service; }

  [[nodiscard]] Health& health() { return health_; }
  [[nodiscard]] ApiKeys& keys() { return keys_; }

  [[nodiscard]] std::optional<http::Response> screen(const http::Request& request) const override;
  [[nodiscard]] http::Reply handle(const http::Request& request, const http::Wake& wake) const override;
  [[nodiscard]] http::Response error(const http::Request& request, int status,
                                     const std::string& message) const override;
  [[nodiscard]] http::Headers common_headers(const http::Request& request) const override;
  void note_response(const http::Request& request, int status) const override;

 private:
  // Without the prefix; empty if it lacks it.
  [[nodiscard]] std::string_view inner_path(const http::Request& request) const;
  [[nodiscard]] std::optional<http::Response> check_readiness(const http::Request& request, const Route& route) const;

  std::string prefix_;
  ApiKeys keys_;
  Cors cors_;
  bool serves_page_;
  Health health_;
};

}  // namespace outrider::server::api
