// Reads the tools that a request declares.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "server/chat/reply_plan.h"

namespace outrider::server::chat {

// Of several with one name, the first counts. Throws ChatError.
[[nodiscard]] std::vector<Tool> read_tools(const std::vector<nlohmann::ordered_json>& declarations);

}  // namespace outrider::server::chat
