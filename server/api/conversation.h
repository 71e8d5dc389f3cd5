// What the three chat dialects share, from a request's fields to a running completion.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/api/answer_format.h"
#include "server/api/completion.h"
#include "server/chat/chat.h"

namespace outrider::server::api {

struct Conversation {
  ChatRequest chat;
  std::string format_field;  // the one that asked for chat.answer_format
};

// Has the fields that every dialect takes under llama-server's names, and the answer's format.
[[nodiscard]] Conversation begin_conversation(const Field& body, const Field& format);

// A string, or an array of parts whose texts are joined by newlines. Empty if the field is absent.
[[nodiscard]] std::string read_text(const Field& content, std::string (*read_part)(const Field&));
// What stands for a part of a tool's result that is not text. Clients replay results, so a refusal would end the chat.
[[nodiscard]] std::string describe_omitted(std::string_view part_type);
// Joins as read_text does, but for a newline beside an empty text.
void append_line(std::string& text, std::string_view more);
// A JSON string as it is, and an object as one.
[[nodiscard]] std::string read_arguments(const Field& field);

// A function in the shape that templates read. Its description and `strict` are those in `declaration`.
[[nodiscard]] Json make_tool(const std::string& name, const Field& declaration, const Field& parameters);
[[nodiscard]] const std::string& read_tool_name(const Field& field);
// These three come after the tools have been read, and blame `choice` for a tool that is not among them.
// The mode is auto, none, or required, which is also called any.
void choose_tools_by_mode(ChatRequest& chat, const Field& choice, const std::string& mode);
void choose_tool_by_name(ChatRequest& chat, const Field& choice, const std::string& name);
void keep_only_tools(ChatRequest& chat, const Field& choice, const std::vector<std::string>& names);

// Chat::prepare, with its errors as ApiError.
[[nodiscard]] PreparedChat prepare_chat(const Service& service, const ChatRequest& chat);
[[nodiscard]] std::string render_conversation(const Service& service, const Conversation& conversation);
[[nodiscard]] size_t count_prompt_tokens(const Service& service, const Conversation& conversation);
// `request` has no prompt yet.
[[nodiscard]] http::Reply start_chat(const Call& call, Conversation conversation, CompletionRequest request,
                                     std::unique_ptr<ReplyFormat> format);

}  // namespace outrider::server::api
