#include "server/api/conversation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/api/error.h"
#include "server/api/prompts.h"

namespace outrider::server::api {
namespace {

// Put after the last message's text, to find in the rendered prompt where the model should go on.
constexpr std::string_view kContinuationMark = "OUTRIDER_CONTINUES_HERE";

std::string read_role(const Field& field) {
  const std::string& role = field.string();
  if (role == "developer") return "system";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    field.refuse("must be system, developer, user, assistant or tool");
  }
  return role;
}

std::string read_content(const Field& field) {
  if (field.json().is_string()) return field.string();
  if (!field.json().is_array()) field.refuse("must be a string or an array of parts");
  std::string text;
  for (size_t i = 0; i < field.array_size(); ++i) {
    const Field part = field.at(i);
    if (part["type"].string() != "text") part["type"].refuse("must be text: images, audio and files are not supported");
    if (i > 0) text += '\n';
    text += part["text"].string();
  }
  return text;
}

// Clients replay arguments as a JSON string, and templates want the object. A string that is not one stays as it is.
Json read_arguments(const Field& field) {
  if (!field) return Json::object();
  if (field.json().is_object()) return field.json();
  const std::string& text = field.string();
  try {
    Json parsed = parse_json(text);
    return parsed.is_object() ? std::move(parsed) : Json(text);
  } catch (const ApiError&) {
    return text;
  }
}

Json read_tool_call(const Field& field) {
  const Field function = field["function"];
  Json call = {
      {"type", "function"},
      {"function", {{"name", function["name"].string()}, {"arguments", read_arguments(function["arguments"])}}}};
  if (const Field id = field["id"]) call["id"] = id.string();
  return call;
}

Json read_message(const Field& field) {
  const std::string role = read_role(field["role"]);
  const Field content = field["content"];
  Json message = {{"role", role}, {"content", !content && role == "assistant" ? "" : read_content(content)}};
  for (const char* key : {"name", "tool_call_id"}) {
    if (const Field member = field[key]) message[key] = member.string();
  }
  if (const Field reasoning = field.any_of({"reasoning_content", "reasoning"})) {
    message["reasoning_content"] = reasoning.string();
  }
  if (const Field calls = field["tool_calls"]) {
    for (size_t i = 0; i < calls.array_size(); ++i) message["tool_calls"].push_back(read_tool_call(calls.at(i)));
  }
  return message;
}

Json read_messages(const Field& field) {
  if (field.array_size() == 0) field.refuse("must hold at least one message");
  Json messages = Json::array();
  for (size_t i = 0; i < field.array_size(); ++i) messages.push_back(read_message(field.at(i)));
  return messages;
}

// Null if the model is to be offered none.
Json read_tools(const Field& body) {
  const Field choice = body["tool_choice"];
  const bool is_none = choice && choice.json() == "none";
  if (choice && !is_none && choice.json() != "auto") {
    choice.refuse("must be auto or none: forcing a call is not supported");
  }
  const Field tools = body["tools"];
  if (!tools || tools.array_size() == 0) return nullptr;
  for (size_t i = 0; i < tools.array_size(); ++i) std::ignore = tools.at(i)["function"]["name"].string();
  return is_none ? Json() : tools.json();
}

Json read_template_variables(const Field& body) {
  const Field kwargs = body["chat_template_kwargs"];
  Json variables = kwargs ? kwargs.object() : Json::object();
  if (const Field effort = body["reasoning_effort"]) {
    if (effort.string() == "none") {
      variables["enable_thinking"] = false;
    } else {
      variables["reasoning_effort"] = effort.string();
    }
  }
  return variables;
}

// As in llama-server, a last message from the assistant is continued unless the request says otherwise.
bool continues_last_message(const Field& body, const Json& last) {
  const bool is_open = last["role"] == "assistant" && !last.contains("tool_calls");
  const Field field = body["continue_final_message"];
  const bool continues = field.boolean_or(is_open && !body["add_generation_prompt"]);
  if (continues && body["add_generation_prompt"].boolean_or(false)) field.refuse("contradicts 'add_generation_prompt'");
  return continues;
}

void cut_at_continuation_mark(ChatPrompt& prompt) {
  const size_t end = prompt.text.rfind(kContinuationMark);
  if (end == std::string::npos) throw ApiError(400, "The model's chat template cannot continue the last message");
  prompt.text.resize(end);
  std::erase_if(prompt.input_ranges, [end](const engine::ByteRange& range) { return range.begin >= end; });
  if (!prompt.input_ranges.empty()) prompt.input_ranges.back().end = std::min(prompt.input_ranges.back().end, end);
}

}  // namespace

std::vector<TokenId> read_conversation(const Service& service, const Field& body) {
  const Json tools = read_tools(body);
  const ParsedTemplate& chat_template = tools.is_null() ? service.chat_template : service.tool_chat_template;
  if (!chat_template.parsed) throw ApiError(501, "The model's chat template cannot be read: " + chat_template.error);
  Json messages = read_messages(body["messages"]);
  const bool continues = continues_last_message(body, messages.back());
  if (continues) messages.back()["content"].get_ref<std::string&>() += kContinuationMark;
  const bool opens_turn = body["add_generation_prompt"].boolean_or(!continues);
  ChatPrompt prompt;
  try {
    prompt = chat_template.parsed->render_prompt(messages, tools, opens_turn, read_template_variables(body));
  } catch (const TemplateError& error) {
    throw ApiError(400, std::string("The model's chat template refused the conversation: ") + error.what());
  }
  if (continues) cut_at_continuation_mark(prompt);
  check_text_may_fit(service, prompt.text.size());
  return encode_prompt(service.tokenizer, prompt);
}

}  // namespace outrider::server::api
