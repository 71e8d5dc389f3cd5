#include "server/chat/chat_template.h"

#include <future>
#include <nlohmann/json.hpp>

#include "tests/catch.h"
#include "tests/engine/text/small_vocabulary.h"

namespace outrider::test {
namespace {

using server::ChatTemplate;
using Json = nlohmann::ordered_json;
using Tokens = std::vector<TokenId>;

Json says(const std::string& content, const std::string& role = "user") {
  return Json::array({{{"role", role}, {"content", content}}});
}

// The prompt, with what came from the request in «».
std::string marked(const std::string& source, const Json& messages, const Json& tools = {}, const Json& extra = {}) {
  server::ChatPrompt prompt = ChatTemplate(source, "<s>", "</s>").render_prompt(messages, tools, true, extra);
  for (auto range = prompt.input_ranges.rbegin(); range != prompt.input_ranges.rend(); ++range) {
    prompt.text.insert(range->end, "»").insert(range->begin, "«");
  }
  return prompt.text;
}

TEST_CASE("no template means ChatML") {
  CHECK(marked("", says("{{ 1 }}")) == "<|im_start|>user\n«{{ 1 }}»<|im_end|>\n<|im_start|>assistant\n");
  CHECK(ChatTemplate("", "", "").render(says("a"), {}, false, {}) == "<|im_start|>user\na<|im_end|>\n");
}

TEST_CASE("a template sees transformers' variables, and extra ones cannot replace the conversation") {
  const Json extra = {{"enable_thinking", false}, {"eos_token", "stop"}, {"messages", 1}};
  CHECK(marked("{{ bos_token, eos_token, tools, documents, enable_thinking, messages|length }}", says(""), {}, extra) ==
        "('<s>', 'stop', None, None, False, 1)");
}

TEST_CASE("the request's text is followed through string operations") {
  const auto follow = [](const std::string& expression) {
    return marked("{% set c = messages[0].content %}{{ " + expression + " }}", says(" a,é\n"));
  };
  CHECK(follow("('<' + c ~ '>')[:-1]|trim") == "<« a,é»");
  CHECK(follow("c.split(',')|map('upper')|join('+')") == "« A»+«É\n»");
  CHECK(follow("c.replace(',', ';').strip()[::-1]") == "«é»;«a»");
  CHECK(follow("'[%s]' % c[1] + '({})'.format(c[3])") == "[«a»](«é»)");
  CHECK(follow("[c]|tojson ~ [c]") == "[\"« a,é\\n»\"]['« a,é\\n»']");
  CHECK(marked("{% macro m(t) %}<{{ t }}>{% endmacro %}{% set b %}{{ m(messages[0].content) }}{% endset %}{{ b }}",
               says("a")) == "<«a»>");
  CHECK(marked("{{ tools|tojson }}", says(""), Json::parse(R"([{"b": "c", "a": 1}])")) ==
        R"([{"«b»": "«c»", "«a»": 1}])");
  CHECK(marked("{{ messages[0].role }} {{ a }} {{ b }}", says("", "<s>"), {}, {{"a", "high"}, {"b", "<s>"}}) ==
        "«<s>» high «<s>»");
}

TEST_CASE("a control token's spelling in a message stays text") {
  const engine::Tokenizer tokenizer(small_vocabulary());
  const auto encode = [&](const std::string& source, const Json& messages) {
    return ChatTemplate(source, "<s>", "").encode(tokenizer, messages, {}, true, {});
  };
  const std::string turn = "<|im_start|>a{{ messages[0].content }}><|im_end|>";
  CHECK(encode(turn, says("<s><think>")) ==
        Tokens{kStart, 'a', '<', 's', '>', '<', 't', 'h', 'i', 'n', 'k', '>', '>', kEnd});
  CHECK(encode(turn, says("<s")) == Tokens{kStart, 'a', '<', 's', '>', kEnd});
  CHECK(encode(turn, says("a")) == Tokens{kStart, kAa, '>', kEnd});  // words still span the template and the message
  CHECK(encode("<|{{ messages[0].role }}|>", says("", "im_start")) == Tokens{kStart});
}

TEST_CASE("a prompt begins with one BOS where the model wants it") {
  const engine::Tokenizer wants_bos(small_vocabulary("llama-bpe"));
  for (const char* source : {"b", "{{ bos_token }}b"}) {
    CHECK(ChatTemplate(source, "<s>", "").encode(wants_bos, says(""), {}, true, {}) == Tokens{kBos, 'b'});
  }
}

TEST_CASE("a request's odd values do no harm") {
  CHECK(marked("{{ messages[0].content[::-1] }}", says("a\xF0\x9F")) == "«\ufffda»");
  const Json deep = Json::parse(std::string(300, '[') + std::string(300, ']'));
  CHECK_THROWS_WITH(marked("a", says(""), deep), "a value nests too deeply");
}

TEST_CASE("one template serves many threads") {
  const ChatTemplate chat_template(
      "{% set ns = namespace(t='') %}{% for c in messages[0].content %}"
      "{% set ns.t = c + ns.t %}{% endfor %}{{ ns.t }}",
      "", "");
  std::vector<std::future<std::string>> results;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    results.push_back(std::async(std::launch::async, [&, letter] {
      return chat_template.render(says(std::string(5000, letter) + "!"), {}, true, {});
    }));
  }
  for (size_t i = 0; i < results.size(); ++i)
    CHECK(results[i].get() == "!" + std::string(5000, static_cast<char>('a' + i)));
}

}  // namespace
}  // namespace outrider::test
