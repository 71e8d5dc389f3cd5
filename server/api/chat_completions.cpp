// OpenAI's Chat Completions.
#include "server/api/conversation.h"
#include "server/api/openai_format.h"
#include "server/api/options.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

std::string read_chat_part(const Field& part) {
  const std::string& type = part["type"].string();
  if (type != "text" && type != "refusal") {
    part["type"].refuse("must be text: images, audio and files are not supported");
  }
  return part[type].string();
}

std::string read_chat_result_part(const Field& part) {
  const std::string& type = part["type"].string();
  return type == "text" || type == "refusal" ? read_chat_part(part) : describe_omitted(type);
}

ToolCall read_replayed_call(const Field& function, std::string id) {
  return {std::move(id), function["name"].string(), read_arguments(function["arguments"])};
}

ChatMessage read_chat_message(const Field& field) {
  ChatMessage message = {.role = field["role"].string()};
  std::string& role = message.role;
  if (role == "function") role = "tool";
  if (role != "system" && role != "developer" && role != "user" && role != "assistant" && role != "tool") {
    field["role"].refuse("must be system, developer, user, assistant or tool");
  }
  const Field content = field["content"];
  if (!content && role != "assistant" && role != "tool") content.refuse("is required");
  message.content = read_text(content, role == "tool" ? read_chat_result_part : read_chat_part);
  message.name = field["name"].string_or("");
  message.call_id = field["tool_call_id"].string_or("");
  if (const Field reasoning = field.any_of({"reasoning_content", "reasoning"})) message.reasoning = reasoning.string();
  for (const Field call : field["tool_calls"]) {
    message.calls.push_back(read_replayed_call(call["function"], call["id"].string_or("")));
  }
  if (const Field call = field["function_call"]; call && message.calls.empty()) {
    message.calls.push_back(read_replayed_call(call, ""));
  }
  return message;
}

// `functions` and `function_call` came before tools. Such a client reads its one call from another field.
bool uses_functions(const Field& body) {
  const Field tools = body["tools"];
  return body["functions"] && (!tools || tools.array_size() == 0);
}

const Json& read_function(const Field& function) {
  std::ignore = read_tool_name(function["name"]);
  if (const Field parameters = function["parameters"]) std::ignore = parameters.object();
  return function.json();
}

void read_chat_tools(const Field& body, ChatRequest& chat) {
  for (const Field tool : body["tools"]) {
    if (tool["type"].string_or("function") != "function") tool["type"].refuse("must be function");
    std::ignore = read_function(tool["function"]);
    chat.tools.push_back(tool.json());  // with its keys in the client's order, as templates print it
    chat.tools.back()["type"] = "function";
  }
  if (!uses_functions(body)) return;
  for (const Field function : body["functions"]) {
    chat.tools.push_back({{"type", "function"}, {"function", read_function(function)}});
  }
  chat.allows_parallel_calls = false;
}

const std::string& read_chosen_name(const Field& choice) {
  return (choice["function"] ? choice["function"] : choice)["name"].string();
}

void read_chat_tool_choice(const Field& choice, ChatRequest& chat) {
  if (!choice.is_object()) return choose_tools_by_mode(chat, choice, choice.string_or("auto"));
  const std::string type = choice["type"].string_or("function");
  if (type == "function") return choose_tool_by_name(chat, choice, read_chosen_name(choice));
  if (type != "allowed_tools") return choose_tools_by_mode(chat, choice, type);
  std::vector<std::string> names;
  for (const Field tool : choice[type]["tools"]) names.push_back(read_chosen_name(tool));
  keep_only_tools(chat, choice, names);
  choose_tools_by_mode(chat, choice, choice[type]["mode"].string());
}

Conversation read_chat_conversation(const Field& body) {
  Conversation conversation = begin_conversation(body, body["response_format"]);
  ChatRequest& chat = conversation.chat;
  const Field messages = body["messages"];
  if (messages.array_size() == 0) messages.refuse("must hold at least one message");
  for (const Field message : messages) chat.messages.push_back(read_chat_message(message));
  read_chat_tools(body, chat);
  read_chat_tool_choice(body.any_of({"tool_choice", "function_call"}), chat);
  return conversation;
}

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const Call& call, bool is_stream)
      : OpenAiFormat(call, "chatcmpl-", is_stream ? "chat.completion.chunk" : "chat.completion"),
        uses_functions_(uses_functions(call.body)) {}

  void open_stream(const Completion& completion, std::string& events) override {
    for (const Choice& choice : completion.choices) {
      append_chunk(events, make_entry(choice, "delta", {{"role", "assistant"}, {"content", ""}}));
    }
  }

  void open_part(const Choice& choice, std::string& events) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kCall) hold(choice, call_delta(choice, call_json(part)), events);
  }

  void add_text(const Choice& choice, const std::string& text, std::string& events) override {
    const Part::Kind kind = choice.parts.back().kind;
    if (kind == Part::Kind::kCall)
      return hold(choice, call_delta(choice, {{"function", {{"arguments", text}}}}), events);
    hold(choice, {{kind == Part::Kind::kText ? "content" : "reasoning_content", text}}, events);
  }

  void end_token(const Completion& completion, const Choice& choice, std::string& events) override {
    Json logprobs = num_shown(completion, choice) == 0 ? Json() : logprobs_json(completion, choice, /*body=*/nullptr);
    if (held_delta_.empty() && logprobs.is_null()) return;
    append_chunk(events, make_entry(choice, "delta", std::exchange(held_delta_, Json::object()), std::move(logprobs)));
  }

 private:
  Json whole_entry(const Completion& completion, const Choice& choice, LongJson& body) override {
    const std::string text = choice.joined(Part::Kind::kText);
    Json message = {{"role", "assistant"}, {"content", text.empty() && choice.num_calls > 0 ? Json() : Json(text)}};
    const std::string reasoning = choice.joined(Part::Kind::kReasoning);
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
    for (const Part& part : choice.parts) {
      if (part.kind != Part::Kind::kCall) continue;
      if (uses_functions_) {
        if (!message.contains("function_call")) message["function_call"] = call_json(part).at("function");
      } else {
        message["tool_calls"].push_back(call_json(part));
      }
    }
    return make_entry(choice, "message", std::move(message), logprobs_json(completion, choice, &body));
  }

  Json last_entry(const Choice& choice) const override { return make_entry(choice, "delta", Json::object()); }

  const char* finish_reason(const Choice& choice) const override {
    if (choice.is_cut_short() || choice.num_calls == 0) return OpenAiFormat::finish_reason(choice);
    return uses_functions_ ? "function_call" : "tool_calls";
  }

  static Json call_json(const Part& call) {
    return {
        {"id", "call_" + call.id}, {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.text}}}};
  }

  [[nodiscard]] Json call_delta(const Choice& choice, const Json& call) const {
    if (uses_functions_) return choice.num_calls == 1 ? Json{{"function_call", call.at("function")}} : Json::object();
    Json entry = {{"index", choice.num_calls - 1}};
    entry.update(call);
    return {{"tool_calls", Json::array({std::move(entry)})}};
  }

  // A token's last delta waits, to share its chunk with the token's log-probability.
  void hold(const Choice& choice, Json delta, std::string& events) {
    if (!held_delta_.empty()) append_chunk(events, make_entry(choice, "delta", std::move(held_delta_)));
    held_delta_ = std::move(delta);
  }

  [[nodiscard]] Json logprobs_json(const Completion& completion, const Choice& choice, LongJson* body) const {
    if (completion.request.options.num_top_logprobs < 0) return nullptr;
    return {{"content", list_json(body, logprobs_list(service(), choice.tokens, num_shown(completion, choice)))}};
  }

  bool uses_functions_;
  Json held_delta_ = Json::object();
};

}  // namespace

http::Reply post_chat_completions(const Call& call) {
  CompletionRequest request = read_options(call.service, call.body, RouteKind::kChat);
  const Field top = call.body["top_logprobs"];
  const int num_top_logprobs = top.integer_or(0, 0, kernels::kMaxTopLogprobs);
  if (call.body["logprobs"].boolean_or(false)) {
    request.options.num_top_logprobs = num_top_logprobs;
  } else if (num_top_logprobs > 0) {
    top.refuse("needs 'logprobs' to be true");
  }
  auto format = std::make_unique<ChatFormat>(call, request.stream);
  return start_chat(call, read_chat_conversation(call.body), std::move(request), std::move(format));
}

http::Reply post_chat_input_tokens(const Call& call) {
  return input_tokens_response(count_prompt_tokens(call.service, read_chat_conversation(call.body)));
}

http::Reply post_apply_template(const Call& call) {
  return json_response({{"prompt", render_conversation(call.service, read_chat_conversation(call.body))}});
}

}  // namespace outrider::server::api
