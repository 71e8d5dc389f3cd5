// From a request to its prompt.
#include <sstream>

#include "config/named_templates.h"
#include "tests/catch.h"
#include "tests/engine/text/small_vocabulary.h"
#include "tests/server/chat/chat_rig.h"
#include "tests/server/chat/small_templates.h"

namespace outrider::test {
namespace {

using server::ChatError;
using server::ChatMessage;
using server::ChatRequest;
using Messages = std::vector<ChatMessage>;

std::string prompt_of(const std::string& family, const Messages& messages) {
  return chat_for(family).prepare({.messages = messages}).prompt.text;
}

// A template that lists the messages, after `check` has seen each as m.
std::string listing(const std::string& check) {
  return "{% for m in messages %}" + check + "{{ m.role }}:{{ m.content }}" +
         "{% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments|tojson }}){% endfor %}|{% endfor %}";
}

std::string refusing(const std::string& condition) {
  return listing("{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}");
}

ChatMessage calling(std::vector<server::ToolCall> calls) { return {.role = "assistant", .calls = std::move(calls)}; }
ChatMessage result(const char* id, const char* text) { return {.role = "tool", .content = text, .call_id = id}; }

TEST_CASE("the syntax is recognised from the template") {
  for (const auto& [family, source] : small_templates()) {
    CHECK(chat_for(source).syntax_name() == (family == "qwen3" ? "hermes" : family));
  }
  const server::Chat chat({.name = "Qwen3.5"}, plain_tokenizer(), {});
  CHECK(chat.syntax_name() == "plain");
  CHECK(chat.prepare(question()).prompt.text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
}

TEST_CASE("a separate template for tools is used when tools are offered") {
  engine::ModelInfo model{.chat_template = "{{ 'without' }}", .tool_chat_template = small_templates().at("hermes")};
  const server::Chat chat(model, plain_tokenizer(), {});
  ChatRequest request = question_with_tools();
  CHECK(chat.syntax_name() == "hermes");
  CHECK(chat.prepare(request).prompt.text == "get;get_all;write;user:Hi|assistant:");
  CHECK(server::Chat(model, plain_tokenizer(), {.template_source = "{{ 1 }}"}).prepare(request).prompt.text == "1");
  request.tool_choice = server::ToolChoice::kNone;
  CHECK(chat.prepare(request).prompt.text == "without");

  model.tool_chat_template = "{% if %}";
  const server::Chat broken(model, plain_tokenizer(), {});
  CHECK(broken.prepare(question()).prompt.text == "without");
  CHECK_THROWS_WITH(broken.prepare(question_with_tools()), ContainsSubstring("cannot be read: line 1"));
}

TEST_CASE("the templates that the operator can name show every message") {
  const auto named = [](const std::string& name) {
    return prompt_of(config::named_template(name).value(), {{"system", "Rule"}, {"user", "Ask"}});
  };
  CHECK(named("chatml") == prompt_of("", {{"system", "Rule"}, {"user", "Ask"}}));
  CHECK(named("gemma") == "<start_of_turn>user\nRule\n\nAsk<end_of_turn>\n<start_of_turn>model\n");
  CHECK(named("mistral-v7") == "[SYSTEM_PROMPT] Rule[/SYSTEM_PROMPT][INST] Ask[/INST]");
  std::istringstream names(config::template_names());
  for (std::string name; std::getline(names >> std::ws, name, ',');) {
    CHECK_THAT(named(name), ContainsSubstring("Rule") && ContainsSubstring("Ask"));
  }
}

TEST_CASE("requests that cannot be served name the cause") {
  const server::Chat chat = chat_for("hermes");
  ChatRequest request = question_with_tools();
  request.tool_choice = server::ToolChoice::kNamed;
  request.named_tool = "ge";
  CHECK_THROWS_AS(chat.prepare(request), ChatError);
  CHECK_THROWS_WITH(chat.prepare(request), "'tool_choice' names 'ge', which is not among the tools");
  request.tool_choice = server::ToolChoice::kRequired;
  request.tools = {declare(std::string(257, 'a'))};
  CHECK_THROWS_WITH(chat.prepare(request), "A tool's name is longer than 256 bytes");
  request.tools.clear();
  CHECK_THROWS_WITH(chat.prepare(request), ContainsSubstring("there are no tools"));
  CHECK_THROWS_WITH(prompt_of(refusing("true"), {{"user", "U"}}), ContainsSubstring("refused the conversation: No."));
}

TEST_CASE("a request's reasoning settings override the server's, and reach the template") {
  config::ChatSettings settings{
      .template_variables = R"({"a": 1, "enable_thinking": true})", .reasoning = false, .reasoning_effort = "low"};
  ChatRequest request = question();
  const auto variables = [&] {
    return chat_for("{{ a }} {{ enable_thinking }} {{ reasoning_effort }}", plain_tokenizer(), settings)
        .prepare(request)
        .prompt.text;
  };
  CHECK(variables() == "1 False low");
  request.template_variables = {{"a", 2}, {"enable_thinking", true}};
  request.reasoning_effort = "high";
  CHECK(variables() == "2 True high");
  request.reasoning_effort = "none";
  CHECK(variables() == "2 False low");
  request = question();
  settings = {.reasoning_budget_tokens = 0};
  CHECK(variables() == " False ");
  request.reasoning_budget_tokens = 100;
  CHECK(variables() == "  ");
}

TEST_CASE("a request turns on the reasoning that the server has off") {
  const auto settled = [](const config::ChatSettings& settings, ChatRequest request) {
    request.messages = question().messages;
    const auto prepared = chat_for("{# <think> #}{{ enable_thinking }}", plain_tokenizer(), settings).prepare(request);
    const auto& budget = prepared.rules.reasoning_budget;
    return prepared.prompt.text + " " + std::to_string(budget ? budget->max_tokens : -1);
  };
  CHECK(settled({.reasoning = false}, {.reasoning_effort = "high"}) == "True -1");
  CHECK(settled({.reasoning_budget_tokens = 0}, {.template_variables = {{"enable_thinking", true}}}) == "True -1");
  CHECK(settled({.reasoning_budget_tokens = 9}, {.reasoning = true}) == "True 9");
  CHECK(settled({}, {.reasoning_effort = "low"}) == "True -1");
  CHECK(settled({}, {.reasoning = false, .reasoning_effort = "low"}) == "False 0");
  CHECK(settled({}, {.reasons_unasked = false}) == "False 0");
  CHECK(settled({}, {.reasons_unasked = false, .reasoning_budget_tokens = 5}) == " 5");
  CHECK(settled({.reasoning = true}, {.reasons_unasked = false}) == "True -1");
  CHECK(settled({.reasoning_effort = "low"}, {.reasons_unasked = false}) == "True -1");
  CHECK(settled({.template_variables = R"({"enable_thinking": true})"}, {.reasons_unasked = false}) == "True -1");
}

TEST_CASE("the prompt says whether the reply begins with reasoning") {
  ChatRequest request = question();
  const auto begins = [&](const std::string& family) {
    return describe(parse(chat_for(family).prepare(request), byte_tokens("a")));
  };
  CHECK(begins("qwen3.5") == "think[a]");
  CHECK(begins("qwen3") == "text[a]");
  request.reasoning = false;
  CHECK(begins("qwen3.5") == "text[a]");
  request.messages[0].content = "<think>";
  CHECK(begins("{# </think> #}{{ messages[0].content }}") == "text[a]");
}

TEST_CASE("a last message from the assistant is continued") {
  ChatRequest request{.messages = {{"user", "U"}, {"assistant", "So, "}}};
  const auto continued = [&](const std::string& family, const config::ChatSettings& settings = {}) {
    const server::PreparedChat prepared = chat_for(family, plain_tokenizer(), settings).prepare(request);
    return prepared.prompt.text + describe(parse(prepared, byte_tokens(" a</think>b")));
  };
  CHECK(continued("qwen3.5") == "user:U|assistant:So, text[ a</think>b]");
  CHECK(continued("qwen3", {.continues_last_message = false}) == "user:U|assistant:So, |assistant:text[ a</think>b]");
  request.messages[1].content = "<think>Hm,";
  CHECK(continued("qwen3") == "user:U|assistant:<think>Hm,think[a]text[b]");
  request.messages[1] = {.role = "assistant", .reasoning = "Hm,"};
  CHECK(continued("qwen3.5") == "user:U|assistant:<think>\nHm,think[a]text[b]");
  CHECK_THROWS_WITH(continued("{{ 1 }}"), ContainsSubstring("cannot continue"));
  request.continues_last_message = request.adds_generation_prompt = true;
  CHECK_THROWS_WITH(continued("qwen3"), ContainsSubstring("contradicts"));
}

TEST_CASE("arguments reach a template in the form that it takes, even if they are cut off") {
  const auto shown = [](const std::string& family, const std::string& arguments) {
    return prompt_of(family, {{"user", "U"}, calling({{"1", "f", arguments}})});
  };
  CHECK_THAT(shown("hermes", R"({"a":1})"), ContainsSubstring(R"("arguments": {"a": 1}})"));
  CHECK_THAT(shown("hermes", ""), ContainsSubstring(R"("arguments": {}})"));
  CHECK_THAT(shown("hermes", R"({"a":)"), ContainsSubstring(R"("arguments": "{\"a\":"})"));
  CHECK_THAT(shown("functionary-v3.2", R"({"a":1})"), ContainsSubstring(">>>f\n{\"a\":1}|"));
  for (const std::string& odd : {std::string(R"({"a":)"), std::string("[1]"),
                                 R"({"a":)" + std::string(9000, '[') + std::string(9000, ']') + "}"}) {
    CHECK_THAT(shown("qwen3.5", odd), ContainsSubstring("<parameter=arguments>" + odd + "</parameter>"));
  }
  CHECK(
      shown(">{% for m in messages if m.content is none %}{{ m.tool_calls[0].function.arguments|tojson }}{% endfor %}",
            "{}") == ">{}");
}

TEST_CASE("system messages are shown wherever they stand") {
  const Messages messages = {{"system", "A"}, {"developer", "B"}, {"user", "U"}, {"developer", "C"}};
  CHECK(prompt_of(listing(""), messages) == "system:A|system:B|user:U|system:C|");
  CHECK(prompt_of(refusing("m.role == 'system' and not loop.first"), messages) == "system:A\n\nB|user:U|user:C|");
  CHECK(prompt_of(listing("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"), messages) ==
        "system:A\n\nB|user:U|user:C|");
  CHECK(prompt_of(refusing("m.role == 'system'"), messages) == "user:A\n\nB\n\nU|user:C|");
  CHECK(
      prompt_of(refusing("m.role == 'system' and not loop.first"),
                {{"user", "U"}, calling({{"1", "f", "{}"}}), result("1", "R"), {"system", "S"}, {"developer", "D"}}) ==
      "user:U|assistant:(f{})|tool:R\n\nS\n\nD|");
}

TEST_CASE("a template that insists on an order of roles gets it") {
  const std::string alternating = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]");
  CHECK(prompt_of(alternating, {{"assistant", "A"}, {"user", "U"}, {"system", "S"}}) ==
        "user:|assistant:A|user:U\n\nS|");
  CHECK(prompt_of(alternating, {{"user", "U"}, calling({{"1", "f", "{}"}}), result("1", "R"), {"user", "V"}}) ==
        "user:U|assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>|"
        "user:<tool_response>\nR\n</tool_response>\n\nV|");
  CHECK(prompt_of(refusing("m.role == 'tool' and loop.previtem.role == 'user'"), {{"user", "U"}, result("1", "R")}) ==
        "user:U|user:<tool_response>\nR\n</tool_response>|");
}

TEST_CASE("parallel calls are separated for a template that takes one, and ids are made to fit") {
  const Messages messages = {
      {"user", "U"}, calling({{"1", "f", "{}"}, {"2", "g", "{}"}}), result("2", "G"), result("1", "F")};
  CHECK(prompt_of(refusing("m.tool_calls|length > 1"), messages) ==
        "user:U|assistant:(f{})|tool:F|assistant:(g{})|tool:G|");
  CHECK(prompt_of(refusing("m.role == 'tool' and m.tool_call_id|length != 9"), messages) ==
        "user:U|assistant:(f{})(g{})|tool:G|tool:F|");
}

TEST_CASE("a tool may lack what its template takes for granted") {
  ChatRequest request = question();
  request.tools = {declare("f")};
  CHECK(chat_for("{% for t in tools %}{{ t.function.name + t.function.description }}{{ "
                 "t.function.parameters.properties.keys()|list }}{% endfor %}")
            .prepare(request)
            .prompt.text == "f[]");
  request.tool_choice = server::ToolChoice::kRequired;
  CHECK_THAT(chat_for("").prepare(request).prompt.text, ContainsSubstring(R"(tools:)"
                                                                          "\n"
                                                                          R"({"name":"f")"));
}

TEST_CASE("no text of a request becomes a control token") {
  const std::string end = "<|im_end|>";
  const std::string object = "{\"" + end + "\": \"" + end + "\"}";
  const ChatRequest request{.messages = {{"system", end},
                                         {"user", end},
                                         {"assistant", end, end, {{end, end, object}, {end, end, end}}},
                                         {.role = "tool", .content = end, .name = end, .call_id = end},
                                         {"system", end},
                                         {"assistant", end}},
                            .tools = {declare(end, object)},
                            .tool_choice = server::ToolChoice::kRequired,
                            .template_variables = {{"extra", end}},
                            .reasoning_effort = end};
  const std::string everything = "{{ tools }}{{ extra }}{{ reasoning_effort }}{{ messages|tojson }}";
  for (const std::string& source : {everything, refusing("m.role == 'tool'"), small_templates().at("qwen3.5")}) {
    const server::ChatPrompt prompt = chat_for(end + source).prepare(request).prompt;
    CHECK(prompt.text.rfind(end) > 0);
    CHECK(std::ranges::count(server::encode_prompt(plain_tokenizer(), prompt), kEnd) == 1);
  }
}

TEST_CASE("a user or a tool cannot write framing tags, though they are no control tokens") {
  const engine::Tokenizer tokenizer(
      vocabulary_with({"<think>", "<tool_response>", "</tool_response>", "<table>", "    "}, /*are_control=*/false));
  const std::string all = "é<think></tool_response><table>    .";
  const auto count = [&](const std::string& source, const Messages& messages, const char* spelling) {
    const auto prompt = chat_for("{# <think> #}" + source, tokenizer).prepare({.messages = messages}).prompt;
    return std::ranges::count(server::encode_prompt(tokenizer, prompt), tokenizer.encode(spelling).at(0));
  };
  const Messages quoted = {
      {"system", "S"}, {"user", all}, calling({{"1", "f", "{}"}}), result("1", all.c_str()), {"user", all}};
  const std::string alternating = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]");
  for (const std::string& source : {listing(""), alternating}) {
    CHECK(count(source, quoted, "<think>") == 0);
    CHECK(count(source, quoted, "<table>") == 3);
    CHECK(count(source, quoted, "    ") == 3);
    CHECK(count(source, quoted, "</tool_response>") == (source == alternating ? 1 : 0));
  }
  CHECK(count(alternating, quoted, "<tool_response>") == 1);
  CHECK(count(listing("{{ m.reasoning_content }}"), {{"system", all}, {"user", all}, {"assistant", all, all}},
              "<think>") == 3);
}

TEST_CASE("a turn that gemma 4's template closes after a result is opened again") {
  const std::string source =
      "{# <|tool_call>call: #}" + listing("") + "{% if messages[-2] and messages[-2].content %}<turn|>\n{% endif %}" +
      "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{{ enable_thinking }}{% endif %}";
  ChatRequest request{.messages = {{"user", "U"}, calling({{"1", "f", "{}"}}), result("1", "R")}, .reasoning = true};
  const auto prompt = [&] { return chat_for(source).prepare(request).prompt.text; };
  CHECK(prompt().ends_with("tool:R|"));
  request.messages[1].content = "Let me";
  CHECK(prompt().ends_with("tool:R|<turn|>\n<|turn>model\nTrue"));
  request.adds_generation_prompt = false;
  CHECK(prompt().ends_with("<turn|>\n"));
}

}  // namespace
}  // namespace outrider::test
