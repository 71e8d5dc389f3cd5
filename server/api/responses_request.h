// Reads a request to OpenAI's Responses.
#pragma once

#include <string>
#include <unordered_map>

#include "server/api/conversation.h"

namespace outrider::server::api {

// A custom tool takes free text. The model is offered a function with this one parameter for it.
inline constexpr const char* kCustomToolParameter = "input";

// What the client calls a function that the model was offered.
struct DeclaredTool {
  std::string name;
  std::string group;  // its namespace, or empty
  bool is_custom = false;
};

struct ResponsesRequest {
  Conversation conversation;
  std::unordered_map<std::string, DeclaredTool> tools;  // by the name that the model sees
  Json accepted_tools = Json::array();                  // as the client wrote them
};

[[nodiscard]] ResponsesRequest read_responses_request(const Field& body);

}  // namespace outrider::server::api
