// One message of a conversation, whatever dialect it came in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/text/byte_range.h"

namespace outrider::server {

struct ToolCall {
  std::string id;  // may be empty
  std::string name;
  std::string arguments;  // as the client replayed them: usually a JSON object, but perhaps cut off or empty
};

struct ChatMessage {
  std::string role;  // system, developer, user, assistant or tool, in any order
  std::string content;
  std::optional<std::string> reasoning;
  std::vector<ToolCall> calls;
  std::string name;     // or empty
  std::string call_id;  // of the call that a tool's message answers; or empty
  // The parts of `content` that a user or a tool wrote, in order. They are set and kept while a prompt is written.
  std::vector<engine::ByteRange> quoted_ranges;
};

}  // namespace outrider::server
