// Whether a reply has reasoning, and how much, from all that the request and the server say of it.
#pragma once

#include "server/chat/chat.h"

namespace outrider::server::chat {

struct Reasoning {
  nlohmann::ordered_json variables;  // all of the template's, the request's over the server's
  int budget_tokens = -1;            // negative for no limit
};

// `server_variables` is settings.template_variables, as an object.
[[nodiscard]] Reasoning settle_reasoning(const ChatRequest& request, const config::ChatSettings& settings,
                                         const nlohmann::ordered_json& server_variables);

}  // namespace outrider::server::chat
