#include "server/api/template_traits.h"

#include "server/chat/chat.h"

namespace outrider::server::api {
namespace {

// Empty if the template refuses the conversation.
std::string render_probe(const Chat& chat, const ChatRequest& request) {
  try {
    return chat.prepare(request).prompt.text;
  } catch (const ChatError&) {
    return {};
  }
}

}  // namespace

TemplateTraits probe_template(const Chat& chat) {
  if (!chat.fault().empty()) return {};
  const ChatMessage user = {.role = "user", .content = "Hello"};
  const ChatMessage system = {.role = "system", .content = "probe_rule"};
  const ChatMessage answer = {.role = "assistant", .content = "Hi", .reasoning = "probe_thought"};
  const ChatMessage result = {.role = "tool", .content = "1", .call_id = "probe0001"};
  const ToolCall first = {"probe0001", "f", R"({"a": "probe_first"})"};
  const ToolCall second = {"probe0002", "f", R"({"a": "probe_second"})"};
  const std::vector tools(1, nlohmann::ordered_json::parse(R"({"type": "function", "function": {"name": "f",
      "description": "probe_tool", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}})"));
  const auto shows = [&chat](const ChatRequest& request, std::string_view text) {
    return render_probe(chat, request).find(text) != std::string::npos;
  };
  const auto with_calls = [&](std::vector<ToolCall> calls) {
    return ChatRequest{.messages = {user, {.role = "assistant", .calls = std::move(calls)}, result}, .tools = tools};
  };
  const auto with_effort = [&](const char* effort) {
    return render_probe(chat, {.messages = {user}, .reasoning_effort = effort});
  };
  return {.shows_tools = shows({.messages = {user}, .tools = tools}, "probe_tool"),
          .shows_calls = shows(with_calls({first}), "probe_first"),
          .shows_parallel_calls = shows(with_calls({first, second}), "probe_second"),
          .shows_system_message = shows({.messages = {system, user}}, "probe_rule"),
          .shows_earlier_reasoning = shows({.messages = {user, answer, user}}, "probe_thought"),
          .shows_reasoning_effort = with_effort("low") != with_effort("high")};
}

}  // namespace outrider::server::api
