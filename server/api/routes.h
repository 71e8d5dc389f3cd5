// The routes. Each throws ApiError for a bad request.
#pragma once

#include <span>
#include <string_view>

#include "server/api/error.h"
#include "server/api/field.h"
#include "server/api/service.h"
#include "server/http/handler.h"

namespace outrider::server::api {

struct Call {
  const Service& service;
  Field body;  // an object for POST, and absent for GET
  const http::Wake& wake;
  const http::Request& request;  // lives only until the route returns
  std::string_view path;         // the route's own
};

struct Route {
  std::string_view method;
  std::string_view path;  // one that ends in {id} takes any last segment
  http::Reply (*serve)(const Call&);
  bool needs_key = true;
  bool takes_extra_params = false;  // an object of llama-server's fields, which count as the body's own
  bool takes_list = false;          // as its body, in place of an object
  bool needs_body = true;           // of a POST
};

// Those that generate, tokenize or describe the model.
[[nodiscard]] std::span<const Route> dialect_routes();

// Parses the body and runs the route. Whatever a bad request or a full queue throws becomes a response.
[[nodiscard]] http::Reply serve_route(const Route& route, const Service& service, const http::Request& request,
                                      const http::Wake& wake);

// In the shape that the clients of this path read.
[[nodiscard]] http::Response word_error(std::string_view path, const ApiError& error);
[[nodiscard]] http::Response word_full_queue(std::string_view path, const engine::QueueFull& failure);

// native.cpp
http::Reply post_completion(const Call& call);
http::Reply post_infill(const Call& call);
http::Reply post_tokenize(const Call& call);
http::Reply post_detokenize(const Call& call);

// adapters.cpp
http::Reply get_lora_adapters(const Call& call);
http::Reply post_lora_adapters(const Call& call);

// embeddings.cpp
http::Reply post_embeddings(const Call& call);
http::Reply post_native_embeddings(const Call& call);

// rerank.cpp
http::Reply post_rerank(const Call& call);

// slots.cpp
http::Reply get_slots(const Call& call);
http::Reply post_slot_action(const Call& call);

// decisions.cpp
http::Reply post_decisions(const Call& call);

// model_info.cpp
http::Reply get_props(const Call& call);
http::Reply get_models(const Call& call);

// text_completions.cpp
http::Reply post_text_completions(const Call& call);

// chat_completions.cpp
http::Reply post_chat_completions(const Call& call);
http::Reply post_chat_input_tokens(const Call& call);
http::Reply post_apply_template(const Call& call);

// responses.cpp
http::Reply post_responses(const Call& call);
http::Reply post_responses_input_tokens(const Call& call);

// messages.cpp
http::Reply post_messages(const Call& call);
http::Reply post_count_tokens(const Call& call);

}  // namespace outrider::server::api
