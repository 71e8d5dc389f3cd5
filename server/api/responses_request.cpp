#include "server/api/responses_request.h"

namespace outrider::server::api {
namespace {

// Models know only flat names.
std::string flat_name(const std::string& group, const std::string& name) {
  return group.empty() || group.ends_with("__") ? group + name : group + "__" + name;
}

std::string read_flat_name(const Field& field) {
  return flat_name(field["namespace"].string_or(""), field["name"].string());
}

bool is_text_part(const std::string& type) { return type == "text" || type == "refusal" || type.ends_with("_text"); }

std::string read_item_part(const Field& part) {
  const std::string& type = part["type"].string();
  if (!is_text_part(type)) part["type"].refuse("is " + quote(type) + ", which is not supported: only text is");
  return part[type == "refusal" ? "refusal" : "text"].string();
}

std::string read_output_part(const Field& part) {
  const std::string& type = part["type"].string();
  return is_text_part(type) ? read_item_part(part) : describe_omitted(type);
}

// The reasoning, text and calls of one turn are separate items here, and one message to a template.
ChatMessage& assistant_turn(std::vector<ChatMessage>& messages) {
  if (messages.empty() || messages.back().role != "assistant") messages.push_back({.role = "assistant"});
  return messages.back();
}

void read_message_item(const Field& item, std::vector<ChatMessage>& messages) {
  const std::string& role = item["role"].string();
  if (!item["content"]) item["content"].refuse("is required");
  std::string text = read_text(item["content"], read_item_part);
  if (role == "assistant") return append_line(assistant_turn(messages).content, text);
  if (role != "system" && role != "developer" && role != "user") {
    item["role"].refuse("must be system, developer, user or assistant");
  }
  messages.push_back({.role = role, .content = std::move(text)});
}

// Another server's encrypted reasoning is of no use here, and is left out.
void read_reasoning_item(const Field& item, std::vector<ChatMessage>& messages) {
  std::string text = read_text(item["content"], read_item_part);
  if (text.empty()) text = read_text(item["summary"], read_item_part);
  if (text.empty()) return;
  std::optional<std::string>& reasoning = assistant_turn(messages).reasoning;
  append_line(reasoning ? *reasoning : reasoning.emplace(), text);
}

void read_item(const Field& item, std::vector<ChatMessage>& messages) {
  const std::string type = item["type"].string_or("message");
  if (type == "message") return read_message_item(item, messages);
  if (type == "reasoning") return read_reasoning_item(item, messages);
  if (type == "function_call" || type == "custom_tool_call") {
    std::string arguments = type == "function_call" ? read_arguments(item["arguments"])
                                                    : to_text({{kCustomToolParameter, item["input"].string()}});
    assistant_turn(messages).calls.push_back({item["call_id"].string(), read_flat_name(item), std::move(arguments)});
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back(
        {.role = "tool", .content = read_text(item["output"], read_output_part), .call_id = item["call_id"].string()});
  } else {
    item["type"].refuse("is " + quote(type) + ", which is not supported");
  }
}

// Its grammar is shown to the model, and not enforced.
Json custom_tool_parameters(const Field& format) {
  std::string description = "The tool's whole input, as plain text.";
  if (const Field definition = format["definition"]) {
    description += " It follows this " + format["syntax"].string() + " grammar:\n" + definition.string();
  }
  return {{"type", "object"},
          {"properties", {{kCustomToolParameter, {{"type", "string"}, {"description", std::move(description)}}}}},
          {"required", Json::array({kCustomToolParameter})},
          {"additionalProperties", false}};
}

void add_declared_tool(const Field& tool, const std::string& group, ResponsesRequest& request) {
  const std::string& type = tool["type"].string();
  if (type != "function" && type != "custom") {
    tool["type"].refuse("is " + quote(type) + ", which is not supported: only function, custom and namespace are");
  }
  const DeclaredTool declared = {read_tool_name(tool["name"]), group, type == "custom"};
  const std::string name = flat_name(group, declared.name);
  if (!request.tools.emplace(name, declared).second) tool["name"].refuse("is that of an earlier tool");
  Json function = make_tool(name, tool, tool["parameters"]);
  if (declared.is_custom) function["function"]["parameters"] = custom_tool_parameters(tool["format"]);
  request.conversation.chat.tools.push_back(std::move(function));
}

// Codex offers these hosted tools to every server without being asked. A model that is not told of them never calls
// one.
bool is_offered_unasked(const std::string& type) {
  return type.starts_with("web_search") || type == "image_generation" || type == "tool_search";
}

void read_declared_tools(const Field& tools, ResponsesRequest& request) {
  for (const Field tool : tools) {
    const std::string& type = tool["type"].string();
    if (is_offered_unasked(type)) continue;
    if (type == "namespace") {
      for (const Field member : tool["tools"]) add_declared_tool(member, read_tool_name(tool["name"]), request);
    } else {
      add_declared_tool(tool, "", request);
    }
    request.accepted_tools.push_back(tool.json());
  }
}

void read_responses_tool_choice(const Field& choice, ChatRequest& chat) {
  if (!choice.is_object()) return choose_tools_by_mode(chat, choice, choice.string_or("auto"));
  const std::string& type = choice["type"].string();
  if (type == "function" || type == "custom") return choose_tool_by_name(chat, choice, read_flat_name(choice));
  if (type != "allowed_tools") choice["type"].refuse("is " + quote(type) + ", which is not supported");
  std::vector<std::string> names;
  for (const Field tool : choice["tools"]) {
    if (!is_offered_unasked(tool["type"].string())) names.push_back(read_flat_name(tool));
  }
  keep_only_tools(chat, choice, names);
  choose_tools_by_mode(chat, choice, choice["mode"].string());
}

void refuse_stored_state(const Field& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (const Field field = body[name])
      field.refuse("is not supported, since nothing is stored: send it all as 'input'");
  }
  if (const Field background = body["background"]; background.boolean_or(false)) background.refuse_unsupported();
}

}  // namespace

ResponsesRequest read_responses_request(const Field& body) {
  refuse_stored_state(body);
  ResponsesRequest request = {.conversation = begin_conversation(body, body["text"]["format"])};
  ChatRequest& chat = request.conversation.chat;
  if (std::string instructions = body["instructions"].string_or(""); !instructions.empty()) {
    chat.messages.push_back({.role = "system", .content = std::move(instructions)});
  }
  const Field input = body["input"];
  if (input.is_string()) {
    chat.messages.push_back({.role = "user", .content = input.string()});
  } else {
    for (const Field item : input) read_item(item, chat.messages);
  }
  if (chat.messages.empty()) input.refuse("must hold at least one message");
  read_declared_tools(body["tools"], request);
  read_responses_tool_choice(body["tool_choice"], chat);
  chat.reasoning_effort = body["reasoning"]["effort"].string_or(chat.reasoning_effort);
  // Here an assistant's last message is an earlier reply, and no beginning to go on from.
  chat.continues_last_message = chat.continues_last_message.value_or(false);
  return request;
}

}  // namespace outrider::server::api
