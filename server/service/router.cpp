#include "server/service/router.h"

#include <algorithm>
#include <array>

#include "server/api/error.h"
#include "server/api/routes.h"
#include "server/http/api_keys.h"
#include "server/monitor/routes.h"

namespace outrider::server::api {
namespace {

http::Reply get_health(const Call& /*call*/) { return http::Response{.body = R"({"status":"ok"})"}; }

constexpr auto kHealthRoutes = std::to_array<Route>({
    {"GET", "/health", get_health, false},
    {"GET", "/v1/health", get_health, false},
});

const Route* find_route(std::string_view path) {
  for (const auto routes : {std::span<const Route>(kHealthRoutes), dialect_routes(), monitor::monitor_routes()}) {
    const auto found = std::ranges::find(routes, path, &Route::path);
    if (found != routes.end()) return &*found;
  }
  return nullptr;
}

http::Response with_header(http::Response response, std::string name, std::string_view value) {
  response.headers.emplace_back(std::move(name), value);
  return response;
}

}  // namespace

http::Reply Router::handle(const http::Request& request, const http::Wake& wake) const {
  const Route* route = find_route(request.path);
  if (route == nullptr) return error(404, "There is no such route");
  if (route->needs_key && !api_keys_.empty() && !http::has_api_key(request, api_keys_)) {
    return with_header(error(401, "Invalid API Key"), "WWW-Authenticate", "Bearer");
  }
  if (request.method != route->method) {
    return with_header(error(405, "This route takes " + std::string(route->method)), "Allow", route->method);
  }
  const Service* service = service_;
  if (service == nullptr) return error(503, "Loading model");
  return serve_route(*route, *service, request, wake);
}

http::Response Router::error(int status, const std::string& message) const {
  return ApiError(status, message).response();
}

}  // namespace outrider::server::api
