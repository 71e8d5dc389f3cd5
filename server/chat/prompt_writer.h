// One template, with what it can take. It puts a conversation into a shape that the template renders.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "server/chat/chat_template.h"
#include "server/chat/history.h"
#include "server/chat/syntax.h"

namespace outrider::server::chat {

// Immutable, and safe to use from many threads.
class PromptWriter {
 public:
  // Learns the template's ways by rendering small conversations.
  PromptWriter(ChatTemplate chat_template, const engine::Tokenizer& tokenizer);

  [[nodiscard]] const std::string& source() const { return template_.source(); }
  [[nodiscard]] const Syntax& syntax() const { return syntax_; }
  [[nodiscard]] bool shows_tools() const { return shows_tools_; }

  // `history` is not empty and has no developer messages; `tools` is an array or null. If the template refuses, plainer
  // shapes of the conversation are tried in turn. Throws the first TemplateError if it refuses them all.
  [[nodiscard]] ChatPrompt write(History history, const nlohmann::ordered_json& tools, bool adds_generation_prompt,
                                 const nlohmann::ordered_json& variables) const;

 private:
  void learn_calls();
  void learn_roles();
  void learn_tags(const engine::Tokenizer& tokenizer);
  [[nodiscard]] ChatPrompt render_fitted(History history, const nlohmann::ordered_json& tools,
                                         bool adds_generation_prompt, const nlohmann::ordered_json& variables) const;
  // Empty if the template refuses.
  [[nodiscard]] std::string probe(const History& history, bool has_tools) const;
  void suit(History& history) const;
  [[nodiscard]] nlohmann::ordered_json to_json(const History& history) const;
  [[nodiscard]] nlohmann::ordered_json arguments_json(const std::string& arguments) const;

  ChatTemplate template_;
  Syntax syntax_;
  std::vector<std::string> tags_;  // as in TagPolicy
  bool shows_tools_ = true;
  bool shows_system_ = true;
  bool shows_later_system_ = true;
  bool shows_calls_ = true;
  bool shows_results_ = true;
  bool shows_lone_results_ = true;  // that answer no call
  bool shows_parallel_calls_ = true;
  bool takes_object_arguments_ = true;
  bool takes_string_arguments_ = true;
  bool wants_null_beside_calls_ = false;
  std::string reasoning_key_;  // if it is not reasoning_content
};

}  // namespace outrider::server::chat
