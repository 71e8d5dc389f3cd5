// A request's prompts as token ids.
#pragma once

#include <cstddef>
#include <vector>

#include "server/api/field.h"
#include "server/api/service.h"

namespace outrider::server::api {

[[nodiscard]] TokenId read_token(const Service& service, const Field& field);

// A string, or an array of strings and token ids. `options.add_special` applies only to a string at the start.
[[nodiscard]] std::vector<TokenId> read_tokens(const Service& service, const Field& field,
                                               engine::EncodeOptions options);

[[nodiscard]] size_t count_text_bytes(const Field& field);  // of such a prompt
// As in llama-server, an array that holds a token id is one prompt.
[[nodiscard]] bool is_one_prompt(const Field& field);
// One prompt, or an array of them.
[[nodiscard]] std::vector<std::vector<TokenId>> read_prompts(const Service& service, const Field& field);

// Refuses, without the time that tokenizing would take, a text that cannot fit the context.
void check_text_may_fit(const Service& service, size_t text_bytes);

}  // namespace outrider::server::api
