// A conversation to a prompt, through the model's own Jinja template.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/tokenizer.h"
#include "server/chat/template_error.h"

namespace outrider::server {

struct ChatPrompt {
  std::string text;
  // The parts of `text` that came from the request rather than the template, in order. A role or an extra variable that
  // is one lower-case word counts as the template's, since some build control tokens such as <|user|> from them.
  std::vector<engine::ByteRange> input_ranges;
};

// Where tags such as <think>, which are tokens of their own but no control tokens, count as the template's text.
struct TagPolicy {
  std::vector<std::string> tags;                              // they do anywhere in the messages, tools and variables,
  std::vector<std::vector<engine::ByteRange>> quoted_ranges;  // but for these parts of each message's content
};

// A control token's or a framing tag's spelling within an input range stays text; all else is as Tokenizer::encode
// gives it. The result begins with one BOS if the model wants it, whether or not the template wrote one.
[[nodiscard]] std::vector<TokenId> encode_prompt(const engine::Tokenizer& tokenizer, const ChatPrompt& prompt);

// Renders as transformers' apply_chat_template does. Immutable, cheap to copy, and safe to use from many threads.
class ChatTemplate {
 public:
  // An empty source means ChatML. Throws TemplateError for a syntax error.
  ChatTemplate(std::string_view source, std::string bos_text, std::string eos_text);

  // `messages` is an array, `tools` an array or null, `extra_variables` an object or null.
  // All three throw TemplateError.
  [[nodiscard]] std::string render(const nlohmann::ordered_json& messages, const nlohmann::ordered_json& tools,
                                   bool add_generation_prompt, const nlohmann::ordered_json& extra_variables) const;
  [[nodiscard]] ChatPrompt render_prompt(const nlohmann::ordered_json& messages, const nlohmann::ordered_json& tools,
                                         bool add_generation_prompt, const nlohmann::ordered_json& extra_variables,
                                         const TagPolicy& policy = {}) const;
  // render_prompt, then encode_prompt.
  [[nodiscard]] std::vector<TokenId> encode(const engine::Tokenizer& tokenizer, const nlohmann::ordered_json& messages,
                                            const nlohmann::ordered_json& tools, bool add_generation_prompt,
                                            const nlohmann::ordered_json& extra_variables) const;

  // The source in use, which is ChatML's if none was given.
  [[nodiscard]] const std::string& source() const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace outrider::server
