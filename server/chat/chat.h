// A conversation in, and a prompt, the rules of its reply and a parser for that reply out. Every chat dialect uses it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "config/server_settings.h"
#include "engine/engine.h"
#include "engine/grammar/compiler.h"
#include "server/chat/chat_message.h"
#include "server/chat/chat_template.h"
#include "server/chat/reply_parser.h"

namespace outrider::server {

// The request asks for something that this model or its template cannot do.
class ChatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The fault is the model's and not the request's: the template that this conversation needs cannot be read.
class UnreadableTemplate : public ChatError {
 public:
  using ChatError::ChatError;
};

enum class ToolChoice : uint8_t { kAuto, kNone, kRequired, kNamed };

// How much of a call sampling enforces, from most to least. The lower levels are for tools that are too many or too
// intricate to compile. They never loosen a strict tool, a forced call's name or the answer's format.
enum class Enforcement : uint8_t { kSchemas, kNames, kNothing };

struct ChatRequest {
  std::vector<ChatMessage> messages;
  std::vector<nlohmann::ordered_json> tools;  // each {"type": "function", "function": {"name": a string, ...}}
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::string named_tool;
  bool allows_parallel_calls = true;
  Enforcement enforcement = Enforcement::kSchemas;
  std::optional<engine::Pattern> answer_format;  // binds the answer, and not the reasoning
  std::vector<std::string> stop_strings;         // likewise
  nlohmann::ordered_json template_variables;     // an object, or null
  bool reasons_unasked = true;  // if not, reasoning is off unless the request or the server asks for it
  // Those that are left empty go by the server's settings, and then by the template.
  std::optional<bool> reasoning;
  std::string reasoning_effort;  // "none" turns reasoning off
  std::optional<int> reasoning_budget_tokens;
  std::optional<bool> extracts_reasoning;
  std::optional<bool> continues_last_message;
  std::optional<bool> adds_generation_prompt;
};

struct PreparedChat {
  ChatPrompt prompt;
  engine::ReplyRules rules;
  std::function<std::unique_ptr<ReplyParser>()> make_parser;  // one for each choice
};

// A model's templates and the syntax recognised from them. Immutable, and safe to use from many threads.
class Chat {
 public:
  // The tokenizer must outlive this and its parsers. A template that cannot be read is no error here; see `fault`.
  Chat(const engine::ModelInfo& model, const engine::Tokenizer& tokenizer, const config::ChatSettings& settings);

  // Why there can be no chat with this model; empty if there can.
  [[nodiscard]] const std::string& fault() const;
  [[nodiscard]] const std::string& template_source() const;
  // Of tool calls and reasoning: "qwen3.5", "hermes", "harmony", "plain" and so on.
  [[nodiscard]] const std::string& syntax_name() const;

  // Throws ChatError.
  [[nodiscard]] PreparedChat prepare(const ChatRequest& request) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace outrider::server
