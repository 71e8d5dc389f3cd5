// The routes. Each throws ApiError for a bad request.
#pragma once

#include "server/api/field.h"
#include "server/api/service.h"
#include "server/http/handler.h"

namespace outrider::server::api {

struct Call {
  const Service& service;
  Field body;  // an object for POST, and absent for GET
  const http::Wake& wake;
};

// native.cpp
http::Reply post_completion(const Call& call);
http::Reply post_tokenize(const Call& call);
http::Reply post_detokenize(const Call& call);
http::Reply get_props(const Call& call);

// openai.cpp
http::Reply post_chat_completions(const Call& call);
http::Reply post_text_completions(const Call& call);
http::Reply get_models(const Call& call);

// metrics.cpp
http::Reply get_metrics(const Call& call);

}  // namespace outrider::server::api
