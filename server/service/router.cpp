#include "server/service/router.h"

#include <spdlog/spdlog.h>

#include <array>

#include "server/api/error.h"
#include "server/api/routes.h"
#include "server/monitor/page.h"
#include "server/monitor/routes.h"

namespace outrider::server::api {
namespace {

http::Reply get_health(const Call& call) {
  if (const auto stall = find_stall(call.service)) throw ApiError(503, *stall);
  return http::Response{.body = R"({"status":"ok"})"};
}

constexpr auto kHealthRoutes = std::to_array<Route>({
    {"GET", "/health", get_health, false},
    {"GET", "/v1/health", get_health, false},
});

bool is_path_of(const Route& route, std::string_view path) {
  if (!route.path.ends_with("{id}")) return route.path == path;
  const std::string_view folder = route.path.substr(0, route.path.rfind('/') + 1);
  return path.starts_with(folder) && path.find('/', folder.size()) == std::string_view::npos;
}

// If the path has no route for the method, it is one for another.
const Route* find_route(std::string_view method, std::string_view path) {
  const Route* found = nullptr;
  for (const auto routes : {std::span<const Route>(kHealthRoutes), dialect_routes(), monitor::monitor_routes()}) {
    for (const Route& route : routes) {
      if (is_path_of(route, path) && (found == nullptr || route.method == method)) found = &route;
    }
  }
  return found;
}

http::Response with_header(http::Response response, std::string name, std::string_view value) {
  response.headers.emplace_back(std::move(name), value);
  return response;
}

// Beside the error, whose message clients match whole.
http::Response with_progress(http::Response response, const Health& health) {
  response.body.pop_back();
  response.body +=
      fmt::format(R"(,"stage":"{}","progress":{}}})", stage_name(health.stage), health.loaded_percent / 100.0);
  return response;
}

}  // namespace

Router::Router(const config::ServerSettings& settings)
    : prefix_(settings.api_prefix), keys_(settings), cors_(settings.cors_origins), serves_page_(settings.web_page) {}

std::string_view Router::inner_path(const http::Request& request) const {
  return request.path.starts_with(prefix_) ? std::string_view(request.path).substr(prefix_.size()) : "";
}

std::optional<http::Response> Router::screen(const http::Request& request) const {
  if (cors_.is_preflight(request)) {
    if (cors_.allows(request)) return Cors::accept_preflight(request);
    return error(request, 403, "This origin is not among --cors-origins");
  }
  if (!prefix_.empty() && request.path == prefix_) {  // the web page's links are relative
    return http::Response{.status = 308, .content_type = "text/plain", .headers = {{"Location", prefix_ + "/"}}};
  }
  const Route* route = find_route(request.method, inner_path(request));
  if (route == nullptr) return error(request, 404, "There is no such route");
  if (route->needs_key && !keys_.admit(request)) {
    return with_header(error(request, 401, "Invalid API Key"), "WWW-Authenticate", "Bearer");
  }
  if (request.method != route->method) {
    return with_header(error(request, 405, "This route takes " + std::string(route->method)), "Allow", route->method);
  }
  return check_readiness(request, *route);
}

std::optional<http::Response> Router::check_readiness(const http::Request& request, const Route& route) const {
  if (health_.service == nullptr) {
    if (auto file = monitor::page_response(route.path); file && serves_page_) return file;  // it waits by itself
    return with_progress(error(request, 503, "Loading model"), health_);
  }
  // Scrapes go on while it drains.
  if (health_.is_draining && (route.method != "GET" || route.serve == get_health)) {
    return error(request, 503, "The server is shutting down");
  }
  return std::nullopt;
}

http::Reply Router::handle(const http::Request& request, const http::Wake& wake) const {
  // Again, since a key may have been revoked or a stop begun while the body came.
  if (auto response = screen(request)) return std::move(*response);
  return serve_route(*find_route(request.method, inner_path(request)), *health_.service, request, wake);
}

http::Response Router::error(const http::Request& request, int status, const std::string& message) const {
  return word_error(inner_path(request), ApiError(status, message));
}

http::Headers Router::common_headers(const http::Request& request) const { return cors_.headers(request); }

// Nothing that the client wrote is logged: a wrong URL may hold a key, and an error may quote a prompt.
void Router::note_response(const http::Request& request, int status) const {
  const Route* route = find_route(request.method, inner_path(request));
  const std::string_view name = route != nullptr ? route->path : "other";
  if (const Service* service = health_.service) service->recorder.note_response(name, status);
  const bool is_routine = request.method == "OPTIONS" || (request.method == "GET" && (status == 200 || status == 503));
  const auto level = status == 500 ? spdlog::level::err : is_routine ? spdlog::level::debug : spdlog::level::info;
  const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - request.arrival;
  spdlog::log(level, "{} {} after {:.0f} ms", name, status, elapsed.count());
}

}  // namespace outrider::server::api
