// Anthropic's Messages.
#include <algorithm>

#include "server/api/conversation.h"
#include "server/api/options.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

std::optional<std::string> text_in_block(const Field& block) {
  const std::string& type = block["type"].string();
  if (type == "text") return block["text"].string();
  if (type == "tool_reference") return block["tool_name"].string();
  if (type == "document" && block["source"]["type"].string() == "text") return block["source"]["data"].string();
  return std::nullopt;
}

std::string read_text_block(const Field& block) {
  if (std::optional<std::string> text = text_in_block(block)) return *std::move(text);
  block["type"].refuse("is " + quote(block["type"].string()) + ", which is not supported here: only text is");
}

std::string read_result_block(const Field& block) {
  return text_in_block(block).value_or(describe_omitted(block["type"].string()));
}

// Claude Code begins with "x-anthropic-billing-header: key=value; ...". Its values change from request to request,
// which would leave no prefix to reuse.
std::string_view without_billing_header(std::string_view text) {
  constexpr std::string_view kHeader = "x-anthropic-billing-header:";
  if (!text.starts_with(kHeader)) return text;
  text.remove_prefix(kHeader.size());
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(" \r\n"), text.size()));
    const size_t end = text.find_first_of("; \r\n");
    if (end == std::string_view::npos || text[end] != ';' || text.find('=') > end) return text;
    text.remove_prefix(end + 1);
  }
}

ChatMessage read_assistant_blocks(const Field& blocks) {
  ChatMessage message = {.role = "assistant"};
  std::string reasoning;
  for (const Field block : blocks) {
    const std::string& type = block["type"].string();
    if (type == "thinking") {
      append_line(reasoning, block["thinking"].string());
    } else if (type == "tool_use") {
      message.calls.push_back({block["id"].string(), block["name"].string(), read_arguments(block["input"])});
    } else if (type != "redacted_thinking") {
      append_line(message.content, read_text_block(block));
    }
  }
  if (!reasoning.empty()) message.reasoning = std::move(reasoning);
  return message;
}

// Each result is a message of its own, and they come before what the user says.
void read_user_blocks(const Field& blocks, std::vector<ChatMessage>& messages) {
  std::string text;
  bool has_results = false;
  for (const Field block : blocks) {
    if (block["type"].string() != "tool_result") {
      append_line(text, read_text_block(block));
      continue;
    }
    const std::string lead = block["is_error"].boolean_or(false) ? "Error: " : "";
    messages.push_back({.role = "tool",
                        .content = lead + read_text(block["content"], read_result_block),
                        .call_id = block["tool_use_id"].string()});
    has_results = true;
  }
  if (!text.empty() || !has_results) messages.push_back({.role = "user", .content = std::move(text)});
}

void read_turn(const Field& turn, std::vector<ChatMessage>& messages) {
  const std::string& role = turn["role"].string();
  if (role != "user" && role != "assistant" && role != "system") {
    turn["role"].refuse("must be user, assistant or system");
  }
  const Field content = turn["content"];
  if (!content.json().is_array() || role == "system") {
    messages.push_back({.role = role, .content = read_text(content, read_text_block)});
  } else if (role == "assistant") {
    messages.push_back(read_assistant_blocks(content));
  } else {
    read_user_blocks(content, messages);
  }
}

void read_anthropic_tools(const Field& body, ChatRequest& chat) {
  for (const Field tool : body["tools"]) {
    if (const std::string type = tool["type"].string_or("custom"); type != "custom") {
      tool["type"].refuse("is " + quote(type) + ", which is not supported: only tools with an input_schema are");
    }
    chat.tools.push_back(make_tool(read_tool_name(tool["name"]), tool, tool["input_schema"]));
  }
  const Field choice = body["tool_choice"];
  if (!choice) return;
  if (choice["disable_parallel_tool_use"].boolean_or(false)) chat.allows_parallel_calls = false;
  if (choice["type"].string() == "tool") return choose_tool_by_name(chat, choice, choice["name"].string());
  choose_tools_by_mode(chat, choice, choice["type"].string());
}

// Other types, such as adaptive, leave it to the model. Without the field it is off, as in Anthropic's API.
void read_thinking(const Field& thinking, ChatRequest& chat) {
  const std::string type = thinking["type"].string_or("");
  chat.reasons_unasked = !type.empty() || chat.messages.back().reasoning.has_value();
  if (type == "enabled" || type == "disabled") chat.reasoning = type == "enabled";
  if (const Field budget = thinking["budget_tokens"]) chat.reasoning_budget_tokens = budget.integer_or(0, 0);
}

Conversation read_anthropic_conversation(const Field& body) {
  const Field format = body["output_config"]["format"];
  Conversation conversation = begin_conversation(body, format ? format : body["output_format"]);
  ChatRequest& chat = conversation.chat;
  const std::string system = read_text(body["system"], read_text_block);
  if (const std::string_view text = without_billing_header(system); !text.empty()) {
    chat.messages.push_back({.role = "system", .content = std::string(text)});
  }
  const Field turns = body["messages"];
  if (turns.array_size() == 0) turns.refuse("must hold at least one message");
  for (const Field turn : turns) read_turn(turn, chat.messages);
  read_anthropic_tools(body, chat);
  read_thinking(body["thinking"], chat);
  chat.reasoning_effort = body["output_config"]["effort"].string_or(chat.reasoning_effort);
  return conversation;
}

// The id stands as the signature, since some clients drop a block that has none. It is never checked.
Json block_json(const Part& part, bool is_whole) {
  if (part.kind == Part::Kind::kText) return {{"type", "text"}, {"text", part.text}};
  if (part.kind == Part::Kind::kReasoning) {
    return {{"type", "thinking"}, {"thinking", part.text}, {"signature", is_whole ? part.id : ""}};
  }
  return {{"type", "tool_use"}, {"id", "toolu_" + part.id}, {"name", part.name}, {"input", object_or_empty(part.text)}};
}

Json stop_json(const Choice& choice) {
  using enum engine::FinishReason;
  const engine::Finish& finish = *choice.finish;
  const auto stop = [](const char* reason, Json sequence = nullptr) {
    return Json{{"stop_reason", reason}, {"stop_sequence", std::move(sequence)}};
  };
  if (choice.is_cut_short()) return stop(finish.reason == kLength ? "max_tokens" : "model_context_window_exceeded");
  if (choice.num_calls > 0) return stop("tool_use");
  return finish.reason == kStopString ? stop("stop_sequence", finish.detail) : stop("end_turn");
}

// Until the finish tells how much was reused, the whole prompt counts as input.
Json anthropic_usage_json(const Completion& completion) {
  const Usage usage = usage_of(completion);
  return {{"input_tokens", usage.num_prompt_tokens - usage.num_cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.num_cached_tokens},
          {"output_tokens", usage.num_generated_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.num_reasoning_tokens}}}};
}

class MessagesFormat final : public ReplyFormat {
 public:
  explicit MessagesFormat(const Service& service) : service_(service) {}

  Json whole(const Completion& completion, LongJson& /*body*/) override {
    const Choice& choice = completion.choices.front();
    Json message = empty_message(completion);
    for (const Part& part : choice.parts) message["content"].push_back(block_json(part, /*is_whole=*/true));
    message.update(stop_json(choice));
    return message;
  }

  void open_stream(const Completion& completion, std::string& events) override {
    append_named_event(events, {{"type", "message_start"}, {"message", empty_message(completion)}});
  }

  void open_part(const Choice& choice, std::string& events) override {
    append_named_event(events, {{"type", "content_block_start"},
                                {"index", choice.parts.size() - 1},
                                {"content_block", block_json(choice.parts.back(), /*is_whole=*/false)}});
  }

  void add_text(const Choice& choice, const std::string& text, std::string& events) override {
    const Part::Kind kind = choice.parts.back().kind;
    if (kind == Part::Kind::kText) return append_delta(choice, "text_delta", "text", text, events);
    if (kind == Part::Kind::kReasoning) return append_delta(choice, "thinking_delta", "thinking", text, events);
    append_delta(choice, "input_json_delta", "partial_json", text, events);
  }

  void close_part(const Choice& choice, std::string& events) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kReasoning) append_delta(choice, "signature_delta", "signature", part.id, events);
    append_named_event(events, {{"type", "content_block_stop"}, {"index", choice.parts.size() - 1}});
  }

  void finish_choice(const Completion& completion, const Choice& choice, std::string& events) override {
    append_named_event(
        events, {{"type", "message_delta"}, {"delta", stop_json(choice)}, {"usage", anthropic_usage_json(completion)}});
    append_named_event(events, {{"type", "message_stop"}});
  }

  void fail_stream(const ApiError& error, std::string& events) override {
    events += "event: error\n";
    http::append_event(events, error.anthropic_response().body);
  }

 private:
  [[nodiscard]] Json empty_message(const Completion& completion) const {
    return {{"id", random_id("msg_")},  {"type", "message"},
            {"role", "assistant"},      {"model", service_.model_id},
            {"content", Json::array()}, {"stop_reason", nullptr},
            {"stop_sequence", nullptr}, {"usage", anthropic_usage_json(completion)}};
  }

  static void append_delta(const Choice& choice, const char* type, const char* key, const std::string& text,
                           std::string& events) {
    append_named_event(events, {{"type", "content_block_delta"},
                                {"index", choice.parts.size() - 1},
                                {"delta", {{"type", type}, {key, text}}}});
  }

  const Service& service_;
};

}  // namespace

http::Reply post_messages(const Call& call) {
  CompletionRequest request = read_options(call.service, call.body, RouteKind::kOneChat);
  if (const Field stops = call.body["stop_sequences"]) request.options.stop_strings = read_stop_strings(stops);
  return start_chat(call, read_anthropic_conversation(call.body), std::move(request),
                    std::make_unique<MessagesFormat>(call.service));
}

http::Reply post_count_tokens(const Call& call) {
  return json_response({{"input_tokens", count_prompt_tokens(call.service, read_anthropic_conversation(call.body))}});
}

}  // namespace outrider::server::api
