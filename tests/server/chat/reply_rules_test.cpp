// The rules, as the grammar's compiler enforces them.
#include <random>

#include "tests/catch.h"
#include "tests/server/chat/chat_rig.h"
#include "tests/server/chat/sample_replies.h"
#include "tests/server/chat/small_templates.h"

namespace outrider::test {
namespace {

using server::ChatRequest;
using server::ToolChoice;

class RuledChat {
 public:
  RuledChat(const std::string& family, const ChatRequest& request,
            const engine::Tokenizer& tokenizer = marker_tokenizer())
      : tokenizer_(tokenizer),
        prepared_(chat_for(family, tokenizer).prepare(request)),
        compiler_(tokenizer, tokenizer.vocab_size()),
        source_(compiler_.compile(prepared_.rules)) {}

  [[nodiscard]] bool allows(const std::string& reply) const {
    std::vector<TokenId> tokens = tokenizer_.encode(reply);
    tokens.push_back(prepared_.rules.end_tokens.front());
    const auto constraint = source_->start();
    return std::ranges::all_of(tokens, [&](TokenId token) { return constraint->accept(token); });
  }

  // The split reply of a model that picks at random, but likes to close what is open.
  [[nodiscard]] std::string babble(std::mt19937& random) const {
    const auto constraint = source_->start();
    const auto is_end = [&](TokenId token) { return std::ranges::count(prepared_.rules.end_tokens, token) > 0; };
    std::vector<TokenId> tokens;
    std::vector<uint32_t> mask((tokenizer_.vocab_size() + 31) / 32);
    while (tokens.empty() || !is_end(tokens.back())) {
      const bool is_limited = constraint->fill_mask(mask);
      std::vector<TokenId> options;
      for (TokenId token = 0; token < tokenizer_.vocab_size(); ++token) {
        if (is_limited && (mask[token / 32] >> (token % 32) & 1U) == 0) continue;
        const bool closes = token == '"' || token == '}' || tokenizer_.is_control(token);
        options.insert(options.end(), closes ? 30 : 1, token);
      }
      tokens.push_back(options[random() % options.size()]);
      if (!constraint->accept(tokens.back()) || tokens.size() > 2000) FAIL(tokenizer_.decode(tokens));
    }
    return describe(parse(prepared_, tokens));
  }

 private:
  const engine::Tokenizer& tokenizer_;
  server::PreparedChat prepared_;
  engine::GrammarCompiler compiler_;
  std::shared_ptr<const engine::ConstraintSource> source_;
};

ChatRequest choosing(ToolChoice choice, const std::string& name = "") {
  ChatRequest request = question_with_tools();
  request.tool_choice = choice;
  request.named_tool = name;
  return request;
}

std::string after_reasoning(const std::string& split, const std::string& next) {
  return split.starts_with("think[") ? split.substr(split.find("]" + next) + 1) : split;
}

TEST_CASE("each tool_choice allows just the replies that fit it") {
  for (const auto& [family, source] : small_templates()) {
    const RuledChat free(source, choosing(ToolChoice::kAuto));
    const RuledChat spelled(source, choosing(ToolChoice::kAuto), plain_tokenizer());
    const RuledChat none(source, choosing(ToolChoice::kNone));
    const RuledChat required(source, choosing(ToolChoice::kRequired));
    const RuledChat named(source, choosing(ToolChoice::kNamed, "get"));
    ChatRequest one_call = question_with_tools();
    one_call.allows_parallel_calls = false;
    const RuledChat single(source, one_call);
    for (const SampleReply& reply : well_formed_replies()) {
      if (reply.family != family) continue;
      INFO(family << ": " << reply.text);
      const auto has = [&](const char* part) { return reply.split.find(part) != std::string::npos; };
      const bool is_single = reply.split.find("call[") == reply.split.rfind("call[");
      CHECK(free.allows(reply.text));
      CHECK(spelled.allows(reply.text));
      CHECK(none.allows(reply.text) == !has("call["));
      CHECK(single.allows(reply.text) == (is_single && !has("}]text[")));
      CHECK(required.allows(reply.text) == (has("call[") && !has("text[")));
      CHECK(named.allows(reply.text) == (has("call[get]") && is_single && !has("text[")));
    }
  }
}

TEST_CASE("a tag may be mentioned, but a call that has begun must be valid") {
  const RuledChat chat("qwen3", question_with_tools(), plain_tokenizer());
  CHECK(chat.allows("Use <tool_call> tags."));
  CHECK(chat.allows("<think>Like " + hermes_call("NAME", "…") + "</think>No."));
  CHECK_FALSE(chat.allows(hermes_call("other", "{}")));
  CHECK_FALSE(chat.allows(hermes_call("get", R"({"n": "one"})")));
}

TEST_CASE("whatever the model prefers, the named one of two similar tools is called right after any reasoning") {
  std::mt19937 random(3);
  for (const std::string name : {"get", "get_all"}) {
    std::vector<std::string> sources = {""};  // ChatML knows no tools
    for (const auto& entry : small_templates()) sources.push_back(entry.second);
    for (const std::string& source : sources) {
      ChatRequest request = choosing(ToolChoice::kNamed, name);
      request.reasoning_budget_tokens = 8;
      const RuledChat chat(source, request);
      for (int i = 0; i < 3; ++i) {
        const std::string call = after_reasoning(chat.babble(random), "call[");
        INFO(source << "\n" << call);
        const std::string opening = "call[" + name + "]arguments[";
        REQUIRE(call.starts_with(opening));
        const auto arguments = nlohmann::ordered_json::parse(call.begin() + std::ssize(opening), call.end() - 1);
        CHECK(arguments.contains("n") == (name == "get"));
      }
    }
  }
}

TEST_CASE("a format binds the answer and not the reasoning") {
  std::mt19937 random(4);
  ChatRequest request = question();
  request.answer_format = engine::Pattern::value(R"({"const": [1]})");
  request.reasoning_budget_tokens = 8;
  for (const auto& [family, source] : small_templates()) {
    INFO(family);
    std::string answer = after_reasoning(RuledChat(source, request).babble(random), "text[");
    std::erase_if(answer, [](char byte) { return byte == ' ' || byte == '\n' || byte == '\t'; });
    CHECK(answer == "text[[1]]");
  }
  request.tools = question_with_tools().tools;
  request.reasoning_budget_tokens.reset();
  const RuledChat chat("qwen3.5", request);
  CHECK(chat.allows("Free thought.\n</think>\n\n[1]"));
  CHECK(chat.allows("Free thought.\n</think>\n\n" + xml_call("get", "n", "1")));
  CHECK_FALSE(chat.allows("Free thought."));
  CHECK_FALSE(chat.allows("</think>[2]"));
}

TEST_CASE("reasoning ends at its budget, and at once if it is off") {
  ChatRequest request = question();
  request.reasoning_budget_tokens = 3;
  CHECK(RuledChat("qwen3.5", request).allows("123</think>Yes."));
  CHECK_FALSE(RuledChat("qwen3.5", request).allows("1234</think>Yes."));
  CHECK_FALSE(RuledChat("qwen3", request).allows("<think>1234</think>Yes."));
  CHECK_FALSE(RuledChat("gemma4", request).allows("<|channel>thought\n1234<channel|>Yes."));

  request = question();
  request.reasoning = false;
  const RuledChat harmony("harmony", request);
  const auto thought = [](const std::string& text) {
    return "<|channel|>analysis<|message|>" + text + "<|end|><|start|>assistant";
  };
  const std::string answer = "<|channel|>final<|message|>Yes.";
  CHECK(harmony.allows(thought("") + answer));
  CHECK_FALSE(harmony.allows(thought("Hm.") + answer));
  CHECK_FALSE(harmony.allows(thought("") + thought("Hm.") + answer));
}

TEST_CASE("a plain question is not constrained") {
  for (const auto& [family, source] : small_templates()) {
    const engine::ReplyRules rules = chat_for(source).prepare(question()).rules;
    INFO(family);
    CHECK_FALSE((rules.pattern || rules.reasoning_budget));
  }
}

TEST_CASE("a reply ends at the tokens of its syntax") {
  const engine::Tokenizer tokenizer(
      vocabulary_with({"<|end|>", "<|call|>", "<|tool_response>", "<tool_response|>"}, /*are_control=*/true));
  const auto ends_at = [&](const std::string& family, const std::string& spelling) {
    const engine::ReplyRules rules = chat_for(family, tokenizer).prepare(question()).rules;
    return std::ranges::count(rules.end_tokens, tokenizer.encode(spelling).at(0)) == 1;
  };
  CHECK(ends_at("hermes", "<|end|>"));
  CHECK_FALSE(ends_at("harmony", "<|end|>"));
  CHECK(ends_at("harmony", "<|call|>"));
  CHECK(ends_at("gemma4", "<|tool_response>"));
  CHECK_FALSE(ends_at("gemma4", "<tool_response|>"));
  CHECK(ends_at("hermes", "<|tool_response>"));  // the vocabulary ends there, whatever the template
}

TEST_CASE("128 tools with long names are enforced in every syntax") {
  ChatRequest request = question_with_tools();
  for (int i = 0; request.tools.size() < 128; ++i) {
    const std::string name = "mcp__server" + std::to_string(i) + "__list_operation_" + std::to_string(i);
    request.tools.push_back(declare(name, R"({"properties": {")" + name + R"(": {"type": "string"}}})"));
  }
  request.enforcement = GENERATE(server::Enforcement::kSchemas, server::Enforcement::kNames);
  for (const auto& [family, source] : small_templates()) {
    const RuledChat chat(source, request);
    for (const SampleReply& reply : well_formed_replies()) {
      INFO(family << ": " << reply.text);
      if (reply.family == family) CHECK(chat.allows(reply.text));
    }
  }
  const RuledChat hermes("hermes", request);
  CHECK_FALSE(hermes.allows(hermes_call("other", "{}")));
  CHECK(hermes.allows(hermes_call("get", R"({"n": "one"})")) == (request.enforcement == server::Enforcement::kNames));
}

}  // namespace
}  // namespace outrider::test
