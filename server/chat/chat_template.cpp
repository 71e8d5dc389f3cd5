#include "server/chat/chat_template.h"

#include <nlohmann/json.hpp>

#include "engine/text/utf8.h"
#include "server/chat/jinja/interpreter.h"
#include "server/chat/jinja/parser.h"

namespace outrider::server {
namespace {

using jinja::Entries;
using jinja::Text;
using jinja::Value;
using Json = nlohmann::ordered_json;

constexpr std::string_view kChatMl =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

Value text_value(const std::string& text, bool is_input) {
  return engine::is_valid_utf8(text) ? Text(text, is_input) : Text(engine::replace_invalid_utf8(text), is_input);
}

bool is_plain_word(const Json& json) {
  return json.is_string() &&
         json.get_ref<const std::string&>().find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
}

Value to_value(const Json& json, int depth = 0) {
  if (depth > jinja::kMaxValueDepth) throw TemplateError("a value nests too deeply");
  if (json.is_string()) return text_value(json.get_ref<const std::string&>(), /*is_input=*/true);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, depth + 1));
    return items;
  }
  if (!json.is_object()) return Value::none();
  Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    entries.emplace_back(text_value(key, /*is_input=*/true), to_value(item, depth + 1));
  }
  return entries;
}

// An object whose member `word_key`, or every member if that is null, is the template's own if it is a plain word.
Entries to_entries(const Json& object, const char* word_key) {
  Entries entries;
  for (const auto& [key, item] : object.get_ref<const Json::object_t&>()) {
    const bool is_own = (word_key == nullptr || key == word_key) && is_plain_word(item);
    entries.emplace_back(text_value(key, /*is_input=*/true), is_own ? Text(item.get<std::string>()) : to_value(item));
  }
  return entries;
}

Value messages_value(const Json& messages) {
  jinja::List items;
  for (const Json& message : messages)
    items.push_back(message.is_object() ? to_entries(message, "role") : to_value(message));
  return items;
}

}  // namespace

struct ChatTemplate::Impl {
  std::string source;
  std::string bos_text;
  std::string eos_text;
  jinja::Body body = jinja::parse(source);
};

ChatTemplate::ChatTemplate(std::string_view source, std::string bos_text, std::string eos_text)
    : impl_(std::make_shared<const Impl>(
          Impl{std::string(source.empty() ? kChatMl : source), std::move(bos_text), std::move(eos_text)})) {}

const std::string& ChatTemplate::source() const { return impl_->source; }

ChatPrompt ChatTemplate::render_prompt(const Json& messages, const Json& tools, bool add_generation_prompt,
                                       const Json& extra_variables) const {
  jinja::Rendering rendering = jinja::render(impl_->body, [&] {
    Entries variables = extra_variables.is_object() ? to_entries(extra_variables, nullptr) : Entries();
    const auto set_default = [&](const Value& name, Value value) {
      if (find_entry(variables, name) == nullptr) variables.emplace_back(name, std::move(value));
    };
    set_default(Text("bos_token"), text_value(impl_->bos_text, /*is_input=*/false));
    set_default(Text("eos_token"), text_value(impl_->eos_text, /*is_input=*/false));
    set_default(Text("documents"), Value::none());
    set_entry(variables, Text("messages"), messages_value(messages));
    set_entry(variables, Text("tools"), to_value(tools));
    set_entry(variables, Text("add_generation_prompt"), add_generation_prompt);
    return variables;
  });
  return {std::move(rendering.text), std::move(rendering.input_ranges)};
}

std::string ChatTemplate::render(const Json& messages, const Json& tools, bool add_generation_prompt,
                                 const Json& extra_variables) const {
  return render_prompt(messages, tools, add_generation_prompt, extra_variables).text;
}

std::vector<TokenId> ChatTemplate::encode(const engine::Tokenizer& tokenizer, const Json& messages, const Json& tools,
                                          bool add_generation_prompt, const Json& extra_variables) const {
  return encode_prompt(tokenizer, render_prompt(messages, tools, add_generation_prompt, extra_variables));
}

std::vector<TokenId> encode_prompt(const engine::Tokenizer& tokenizer, const ChatPrompt& prompt) {
  std::vector<TokenId> tokens = tokenizer.encode(prompt.text, {.literal_ranges = prompt.input_ranges});
  if (tokenizer.adds_bos() && (tokens.empty() || tokens[0] != tokenizer.bos()))
    tokens.insert(tokens.begin(), *tokenizer.bos());
  return tokens;
}

}  // namespace outrider::server
