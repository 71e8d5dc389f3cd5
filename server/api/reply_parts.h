// Pieces of a reply that the dialects share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/api/completion.h"

namespace outrider::server::api {

// So far. A prompt counts once, however many choices it has.
struct Usage {
  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;  // of those
  int64_t num_generated_tokens = 0;
  int64_t num_reasoning_tokens = 0;  // of those
};

[[nodiscard]] Usage usage_of(const Completion& completion);
[[nodiscard]] std::string random_id(std::string prefix);
// The reply of OpenAI's routes that only count.
[[nodiscard]] http::Response input_tokens_response(size_t num_tokens);
[[nodiscard]] Json timings_json(const engine::Finish& finish);
// Under llama-server's names.
[[nodiscard]] Json settings_json(const CompletionRequest& request);
[[nodiscard]] Json bytes_json(std::string_view bytes);
// JSON has no infinity, so minus infinity is the lowest float.
[[nodiscard]] float finite_logprob(float logprob);
// Of the first so many tokens: [{id, token, bytes, logprob, top_logprobs: [{id, token, bytes, logprob}]}]
[[nodiscard]] JsonList logprobs_list(const Service& service, const TokenList& tokens, size_t num_tokens);

}  // namespace outrider::server::api
