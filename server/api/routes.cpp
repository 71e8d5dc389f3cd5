#include "server/api/routes.h"

#include <array>
#include <nlohmann/json.hpp>

namespace outrider::server::api {
namespace {

constexpr size_t kMaxExtraParams = 128;

constexpr Route with_extra_params(std::string_view path, http::Reply (*serve)(const Call&)) {
  return {.method = "POST", .path = path, .serve = serve, .takes_extra_params = true};
}

constexpr auto kDialectRoutes = std::to_array<Route>({
    {"GET", "/props", get_props},
    {"GET", "/models", get_models},
    {"GET", "/v1/models", get_models},
    {"GET", "/lora-adapters", get_lora_adapters},
    {.method = "POST", .path = "/lora-adapters", .serve = post_lora_adapters, .takes_list = true},
    {"POST", "/completion", post_completion},
    {"POST", "/completions", post_completion},
    {"POST", "/infill", post_infill},
    {"POST", "/apply-template", post_apply_template},
    {"POST", "/tokenize", post_tokenize},
    {"POST", "/detokenize", post_detokenize},
    {"POST", "/embedding", post_native_embeddings},
    {"POST", "/embeddings", post_native_embeddings},
    {"POST", "/v1/embeddings", post_embeddings},
    {"POST", "/rerank", post_rerank},
    {"POST", "/reranking", post_rerank},
    {"POST", "/v1/rerank", post_rerank},
    {"POST", "/v1/reranking", post_rerank},
    {"GET", "/slots", get_slots},
    {.method = "POST", .path = "/slots/{id}", .serve = post_slot_action, .needs_body = false},
    {"POST", "/v1/systemone", post_decisions},
    {"POST", "/v1/completions", post_text_completions},
    {"POST", "/v1/chat/completions", post_chat_completions},
    {"POST", "/v1/chat", post_chat_completions},
    {"POST", "/chat/completions", post_chat_completions},
    {"POST", "/v1/chat/completions/input_tokens", post_chat_input_tokens},
    {"POST", "/chat/completions/input_tokens", post_chat_input_tokens},
    with_extra_params("/v1/responses", post_responses),
    with_extra_params("/responses", post_responses),
    with_extra_params("/v1/responses/input_tokens", post_responses_input_tokens),
    with_extra_params("/responses/input_tokens", post_responses_input_tokens),
    with_extra_params("/v1/messages", post_messages),
    with_extra_params("/v1/messages/count_tokens", post_count_tokens),
});

void merge_extra_params(Json& body) {
  const Field field = Field(body)["extra_params"];
  if (!field) return;
  if (field.object().size() > kMaxExtraParams)
    field.refuse("has more than " + std::to_string(kMaxExtraParams) + " fields");
  body.update(Json(field.json()));  // a copy, since the body's members move as it grows
}

Json parse_body(const Route& route, const http::Request& request) {
  if (request.method == "GET") return nullptr;
  if (request.body.empty() && !route.needs_body) return Json::object();
  Json body = parse_json(request.body);
  if (route.takes_list ? !body.is_array() : !body.is_object()) {
    throw ApiError(400, std::string("The request body must be a JSON ") + (route.takes_list ? "array" : "object"));
  }
  return body;
}

}  // namespace

std::span<const Route> dialect_routes() { return kDialectRoutes; }

http::Reply serve_route(const Route& route, const Service& service, const http::Request& request,
                        const http::Wake& wake) {
  try {
    Json body = parse_body(route, request);
    if (route.takes_extra_params) merge_extra_params(body);
    return route.serve({service, Field(body), wake, request, route.path});
  } catch (const ApiError& failure) {
    return word_error(route.path, failure);
  } catch (const engine::RequestError& failure) {
    return word_error(route.path, ApiError(400, failure.what()));
  } catch (const engine::QueueFull& failure) {
    return word_full_queue(route.path, failure);
  }
}

http::Response word_full_queue(std::string_view path, const engine::QueueFull& failure) {
  http::Response response = word_error(path, ApiError(503, failure.what()));
  response.headers.emplace_back("Retry-After", std::to_string(failure.retry_after_seconds));
  return response;
}

http::Response word_error(std::string_view path, const ApiError& error) {
  return path.starts_with("/v1/messages") ? error.anthropic_response() : error.response();
}

}  // namespace outrider::server::api
