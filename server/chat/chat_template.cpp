#include "server/chat/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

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

using Tags = std::span<const std::string>;

// All of it is input, but for the tags.
void append_input(Text& text, std::string_view input, Tags tags) {
  const std::string valid = engine::is_valid_utf8(input) ? std::string() : engine::replace_invalid_utf8(input);
  if (!valid.empty()) input = valid;
  for (size_t begin = 0; !tags.empty() && (begin = input.find_first_of("<[", begin)) != std::string_view::npos;) {
    const auto tag =
        std::ranges::find_if(tags, [&](const std::string& known) { return input.substr(begin).starts_with(known); });
    if (tag == tags.end()) {
      ++begin;
    } else {
      text.append(input.substr(0, begin), /*is_input=*/true).append(std::string_view(*tag));
      input.remove_prefix(std::exchange(begin, 0) + tag->size());
    }
  }
  text.append(input, /*is_input=*/true);
}

Text input_text(std::string_view input, Tags tags, std::span<const engine::ByteRange> quoted_ranges = {}) {
  Text text;
  size_t position = 0;
  for (const auto [begin, end] : quoted_ranges) {
    append_input(text, input.substr(position, begin - position), tags);
    append_input(text, input.substr(begin, end - begin), {});
    position = end;
  }
  append_input(text, input.substr(position), tags);
  return text;
}

bool is_plain_word(const Json& json) {
  return json.is_string() &&
         json.get_ref<const std::string&>().find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
}

Value to_value(const Json& json, Tags tags, int depth = 0) {
  if (depth > jinja::kMaxValueDepth) throw TemplateError("a value nests too deeply");
  if (json.is_string()) return input_text(json.get_ref<const std::string&>(), tags);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, tags, depth + 1));
    return items;
  }
  if (!json.is_object()) return Value::none();
  Entries entries;
  for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
    entries.emplace_back(text_value(key, /*is_input=*/true), to_value(item, tags, depth + 1));
  }
  return entries;
}

// An object whose member `word_key`, or every member if that is null, is the template's own if it is a plain word.
Entries to_entries(const Json& object, const char* word_key, Tags tags) {
  Entries entries;
  for (const auto& [key, item] : object.get_ref<const Json::object_t&>()) {
    const bool is_own = (word_key == nullptr || key == word_key) && is_plain_word(item);
    entries.emplace_back(text_value(key, /*is_input=*/true),
                         is_own ? Text(item.get<std::string>()) : to_value(item, tags));
  }
  return entries;
}

Value message_value(const Json& message, Tags tags, std::span<const engine::ByteRange> quoted_ranges) {
  if (!message.is_object()) return to_value(message, tags);
  if (quoted_ranges.empty()) return to_entries(message, "role", tags);
  Entries entries = to_entries(message, "role", {});
  set_entry(entries, Text("content"),
            input_text(message.at("content").get_ref<const std::string&>(), tags, quoted_ranges));
  return entries;
}

Value messages_value(const Json& messages, const TagPolicy& policy) {
  jinja::List items;
  for (const Json& message : messages) {
    std::span<const engine::ByteRange> quoted_ranges;
    if (items.size() < policy.quoted_ranges.size()) quoted_ranges = policy.quoted_ranges[items.size()];
    items.push_back(message_value(message, policy.tags, quoted_ranges));
  }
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
                                       const Json& extra_variables, const TagPolicy& policy) const {
  jinja::Rendering rendering = jinja::render(impl_->body, [&] {
    Entries variables = extra_variables.is_object() ? to_entries(extra_variables, nullptr, policy.tags) : Entries();
    const auto set_default = [&](const Value& name, Value value) {
      if (find_entry(variables, name) == nullptr) variables.emplace_back(name, std::move(value));
    };
    set_default(Text("bos_token"), text_value(impl_->bos_text, /*is_input=*/false));
    set_default(Text("eos_token"), text_value(impl_->eos_text, /*is_input=*/false));
    set_default(Text("documents"), Value::none());
    set_entry(variables, Text("messages"), messages_value(messages, policy));
    set_entry(variables, Text("tools"), to_value(tools, policy.tags));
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
