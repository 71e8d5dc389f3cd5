#include "server/api/router.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "server/api/error.h"
#include "server/api/routes.h"
#include "server/http/api_keys.h"

namespace outrider::server::api {
namespace {

http::Reply get_health(const Call& /*call*/) { return http::Response{.body = R"({"status":"ok"})"}; }

struct Route {
  std::string_view method;
  std::string_view path;
  http::Reply (*serve)(const Call&);
  bool needs_key = true;
};

constexpr auto kRoutes = std::to_array<Route>({
    {"GET", "/health", get_health, false},
    {"GET", "/v1/health", get_health, false},
    {"GET", "/props", get_props},
    {"GET", "/metrics", get_metrics},
    {"GET", "/models", get_models},
    {"GET", "/v1/models", get_models},
    {"POST", "/completion", post_completion},
    {"POST", "/completions", post_completion},
    {"POST", "/tokenize", post_tokenize},
    {"POST", "/detokenize", post_detokenize},
    {"POST", "/v1/completions", post_text_completions},
    {"POST", "/v1/chat/completions", post_chat_completions},
    {"POST", "/v1/chat", post_chat_completions},
    {"POST", "/chat/completions", post_chat_completions},
});

http::Response with_header(http::Response response, std::string name, std::string_view value) {
  response.headers.emplace_back(std::move(name), value);
  return response;
}

Json parse_body(const http::Request& request) {
  if (request.method == "GET") return nullptr;
  Json body = parse_json(request.body);
  if (!body.is_object()) throw ApiError(400, "The request body must be a JSON object");
  return body;
}

}  // namespace

http::Reply Router::handle(const http::Request& request, const http::Wake& wake) const {
  const auto* route = std::ranges::find(kRoutes, request.path, &Route::path);
  if (route == kRoutes.end()) return error(404, "There is no such route");
  if (route->needs_key && !api_keys_.empty() && !http::has_api_key(request, api_keys_)) {
    return with_header(error(401, "Invalid API Key"), "WWW-Authenticate", "Bearer");
  }
  if (request.method != route->method) {
    return with_header(error(405, "This route takes " + std::string(route->method)), "Allow", route->method);
  }
  const Service* service = service_;
  if (service == nullptr) return error(503, "Loading model");
  try {
    const Json body = parse_body(request);
    return route->serve({*service, Field(body), wake});
  } catch (const ApiError& failure) {
    return failure.response();
  } catch (const engine::RequestError& failure) {
    return error(400, failure.what());
  }
}

http::Response Router::error(int status, const std::string& message) const {
  return ApiError(status, message).response();
}

}  // namespace outrider::server::api
