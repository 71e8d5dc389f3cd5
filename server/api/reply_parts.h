// Pieces of a reply that the dialects share.
#pragma once

#include <string_view>

#include "engine/request.h"
#include "server/api/json.h"
#include "server/api/service.h"

namespace outrider::server::api {

[[nodiscard]] Json timings_json(const engine::Finish& finish);
[[nodiscard]] Json bytes_json(std::string_view bytes);
// JSON has no infinity, so minus infinity is the lowest float.
[[nodiscard]] float finite_logprob(float logprob);
// {id, token, bytes, logprob, top_logprobs: [{id, token, bytes, logprob}]}
[[nodiscard]] Json logprob_json(const Service& service, const engine::TokenEvent& event);

}  // namespace outrider::server::api
