#include "server/api/routes.h"

#include <array>
#include <nlohmann/json.hpp>

namespace outrider::server::api {
namespace {

constexpr auto kDialectRoutes = std::to_array<Route>({
    {"GET", "/props", get_props},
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

Json parse_body(const http::Request& request) {
  if (request.method == "GET") return nullptr;
  Json body = parse_json(request.body);
  if (!body.is_object()) throw ApiError(400, "The request body must be a JSON object");
  return body;
}

}  // namespace

std::span<const Route> dialect_routes() { return kDialectRoutes; }

http::Reply serve_route(const Route& route, const Service& service, const http::Request& request,
                        const http::Wake& wake) {
  try {
    const Json body = parse_body(request);
    return route.serve({service, Field(body), wake, request});
  } catch (const ApiError& failure) {
    return word_error(route.path, failure);
  } catch (const engine::RequestError& failure) {
    return word_error(route.path, ApiError(400, failure.what()));
  } catch (const engine::QueueFull& failure) {
    http::Response response = word_error(route.path, ApiError(503, failure.what()));
    response.headers.emplace_back("Retry-After", std::to_string(failure.retry_after_seconds));
    return response;
  }
}

http::Response word_error(std::string_view /*path*/, const ApiError& error) { return error.response(); }

}  // namespace outrider::server::api
