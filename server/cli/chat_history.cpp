#include "server/cli/chat_history.h"

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "server/api/json.h"

namespace outrider::cli {
namespace {

using server::api::Json;

// A server's reply may have any shape, and what has another than the expected one counts as absent.
const Json& member_of(const Json& object, const char* name) {
  static const Json kAbsent;
  return object.is_object() && object.contains(name) ? object[name] : kAbsent;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

std::string error_message(const Json& reply) {
  const Json& error = member_of(reply, "error");
  return text_of(error.is_object() ? member_of(error, "message") : error);
}

void add_sampling_fields(const config::RequestDefaults& given, Json& body) {
  const auto add = [&body](const char* name, const auto& value) {
    if (value) body[name] = *value;
  };
  add("temperature", given.temperature);
  add("top_k", given.top_k);
  add("top_p", given.top_p);
  add("min_p", given.min_p);
  add("repeat_penalty", given.repeat_penalty);
  add("frequency_penalty", given.frequency_penalty);
  add("presence_penalty", given.presence_penalty);
  add("repeat_last_n", given.penalty_window_tokens);
  add("seed", given.seed);
  if (given.max_new_tokens >= 0) body["max_tokens"] = given.max_new_tokens;
  if (!given.cache_prompt) body["cache_prompt"] = false;
}

void add_reasoning_fields(const config::ChatSettings& given, Json& body) {
  Json variables = server::api::object_or_empty(given.template_variables);
  if (given.reasoning) variables["enable_thinking"] = *given.reasoning;
  if (!variables.empty()) body["chat_template_kwargs"] = std::move(variables);
  if (!given.reasoning_effort.empty()) body["reasoning_effort"] = given.reasoning_effort;
  if (given.reasoning_budget_tokens >= 0) body["reasoning_budget_tokens"] = given.reasoning_budget_tokens;
  if (!given.extracts_reasoning) body["reasoning_format"] = "none";
}

}  // namespace

std::string ChatHistory::ask(const std::string& question, const ChatListener& listener) {
  constexpr size_t kMaxLineBytes = size_t{16} << 20U;
  Turn turn{question};
  std::string line;
  const auto on_events = [&](std::string_view bytes) {
    for (const char byte : bytes) {
      if (byte == '\n') {
        read_event_line(std::exchange(line, {}), listener, turn);
      } else if ((line += byte).size() > kMaxLineBytes) {
        throw std::runtime_error("the server sent a line of more than 16 MiB");
      }
    }
  };
  if (const auto refusal = link_.post({request_body(question), on_events, listener.is_stopped})) {
    const std::string message = error_message(server::api::object_or_empty(refusal->body));
    throw std::runtime_error((message.empty() ? "the request was refused" : message) + " (status " +
                             std::to_string(refusal->status) + ")");
  }
  if (turn.finish_reason.empty() && !listener.is_stopped()) {
    throw std::runtime_error("the reply broke off, or was not a stream of chat events");
  }
  if (!turn.answer.empty()) turns_.push_back(turn);
  return turn.finish_reason;
}

std::string ChatHistory::request_body(const std::string& question) const {
  Json body{{"stream", true}};
  if (!settings_.aliases.empty()) body["model"] = settings_.aliases.front();
  add_sampling_fields(settings_.defaults, body);
  add_reasoning_fields(settings_.chat, body);
  Json& messages = body["messages"];
  const auto add_message = [&messages](const char* role, const std::string& content) {
    messages.push_back({{"role", role}, {"content", content}});
  };
  if (!system_prompt_.empty()) add_message("system", system_prompt_);
  for (const Turn& turn : turns_) {
    add_message("user", turn.question);
    add_message("assistant", turn.answer);
    if (!turn.reasoning.empty()) messages.back()["reasoning_content"] = turn.reasoning;
  }
  add_message("user", question);
  return server::api::to_text(body);
}

void ChatHistory::read_event_line(std::string_view line, const ChatListener& listener, Turn& turn) {
  constexpr std::string_view kPrefix = "data:";
  if (!line.starts_with(kPrefix)) return;
  const Json event = server::api::object_or_empty(line.substr(kPrefix.size()));
  if (const std::string message = error_message(event); !message.empty()) throw std::runtime_error(message);
  const Json& choices = member_of(event, "choices");
  if (!choices.is_array() || choices.empty()) return;

  const Json& delta = member_of(choices.front(), "delta");
  if (const std::string piece = text_of(member_of(delta, "reasoning_content")); !piece.empty()) {
    turn.reasoning += piece;
    listener.on_reasoning(piece);
  }
  if (const std::string piece = text_of(member_of(delta, "content")); !piece.empty()) {
    turn.answer += piece;
    listener.on_answer(piece);
  }
  if (const Json& reason = member_of(choices.front(), "finish_reason"); reason.is_string()) {
    turn.finish_reason = text_of(reason);
  }
}

}  // namespace outrider::cli
