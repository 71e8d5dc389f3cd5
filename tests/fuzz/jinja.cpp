// Input: a chat template, and a message's text.
#include <nlohmann/json.hpp>

#include "engine/text/utf8.h"
#include "server/chat/chat_template.h"
#include "tests/fuzz/fuzz.h"

void outrider::fuzz::try_input(std::string_view input) {
  using Json = nlohmann::ordered_json;
  static const Json tools = Json::parse(R"([{"type": "function", "function": {"name": "f", "parameters": {}}}])");
  static const Json variables = Json::parse(R"({"n": 7, "s": "a é b", "numbers": [3, -1, 2.5], "words": ["b", "A"],
      "d": {"b": 1, "A": [null, true]}, "people": [{"name": "a", "age": 3, "pet": {"kind": "cat"}}]})");
  const auto [source, text] = split<2>(input);
  const Json messages = Json::array({{{"role", "user"}, {"content", engine::replace_invalid_utf8(text)}}});
  try {
    const server::ChatPrompt prompt =
        server::ChatTemplate(source, "<s>", "</s>").render_prompt(messages, tools, true, variables);
    size_t end = 0;
    for (const engine::ByteRange range : prompt.input_ranges) {
      require(end <= range.begin && range.begin <= range.end && range.end <= prompt.text.size(), "ranges are in order");
      end = range.end;
    }
  } catch (const server::TemplateError&) {
  }
}
