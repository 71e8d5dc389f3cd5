// Patterns, masks and the reasoning budget.
#include <algorithm>
#include <future>

#include "engine/grammar/automaton.h"
#include "engine/grammar/recent_networks.h"
#include "tests/catch.h"
#include "tests/engine/grammar/rig.h"
#include "tests/engine/text/small_vocabulary.h"

namespace outrider::test {
namespace {

using engine::Pattern;
using Tokens = std::vector<TokenId>;

const GrammarRig& small() { return GrammarRig::shared(); }

void feed(engine::TokenConstraint& constraint, const std::vector<std::string>& pieces) {
  for (const std::string& piece : pieces) REQUIRE(constraint.accept(small().token(piece)));
}

Pattern thought_then(Pattern answer) {
  return Pattern::sequence({Pattern::free_text({"</think>"}), Pattern::literal("</think>"), std::move(answer)});
}

std::unique_ptr<engine::TokenConstraint> start_budget(engine::ReasoningBudget budget,
                                                      std::optional<Pattern> pattern = {}) {
  return small().compiler.compile({.pattern = std::move(pattern), .reasoning_budget = std::move(budget)})->start();
}

TEST_CASE("Rules that limit nothing compile to nothing") { CHECK(small().compiler.compile({}) == nullptr); }

TEST_CASE("A marker in free text begins what follows it") {
  const Pattern text = Pattern::free_text({"<tool_call>", "aab"});
  const Pattern call = Pattern::sequence({Pattern::literal("<tool_call>"), Pattern::gbnf("root ::= [0-9]"), text});
  const Pattern pattern = Pattern::sequence({text, Pattern::repeat(call, 0, 2)});
  for (const char* good : {"", "a <tool_cal> 日本", "<tool<tool_call>1 and <tool_call>2.", "ends with <tool_"}) {
    CHECK(small().matches(pattern, good));
  }
  for (const char* bad :
       {"<tool_call>", "<<tool_call>x", "<tool_call>1<tool_call>2<tool_call>3", "aaab", "\xE6\x97", "\xC0\x80"}) {
    CHECK_FALSE(small().matches(pattern, bad));
  }
}

TEST_CASE("A control token comes only where it is spelled") {
  const Pattern pattern = Pattern::sequence({Pattern::free_text({}), Pattern::literal("<|channel|>x")});
  CHECK(small().matches(pattern, "a<|channel|>x"));
  CHECK_FALSE(small().matches(pattern, "<|channel|>y<|channel|>x"));
  CHECK_FALSE(small().matches(pattern, "<|im_start|><|channel|>x"));
  CHECK_FALSE(small().matches(Pattern::value(R"({"const": "<|channel|>"})"), R"("<|channel|>")"));
}

TEST_CASE("An end token comes only where the reply is complete") {
  const TokenId own_end = small().token("<|channel|>");
  const auto constraint =
      small().compiler.compile({.pattern = Pattern::literal("z"), .end_tokens = {own_end}})->start();
  CHECK(small().allowed(*constraint) == Tokens{'z'});
  CHECK_FALSE(constraint->accept(own_end));
  REQUIRE(constraint->accept('z'));
  CHECK(small().allowed(*constraint) == Tokens{own_end});

  // This one is an ordinary token by its type, and would fit the string.
  const auto in_string = small().start(Pattern::value(R"({"type": "string"})"));
  feed(*in_string, {"\""});
  const Tokens allowed = small().allowed(*in_string);
  CHECK(std::count(allowed.begin(), allowed.end(), kEndOfText) == 0);
  CHECK(small().start(Pattern::literal("<|im_end|>"))->accept(kEnd));
}

TEST_CASE("A reply that no token can continue ends") {
  const auto constraint = small().start(Pattern::gbnf(R"(root ::= <|im_end|> "more")"));
  CHECK(small().allowed(*constraint).size() == small().tokenizer.end_tokens().size());
  CHECK(constraint->accept(kEnd));
}

TEST_CASE("A mask holds exactly the tokens that are accepted") {
  const std::string schema = R"({"properties": {"a": {"type": "string", "maxLength": 5}, "b": {"type": "array"},
      "c": {"type": "string", "minLength": 3, "maxLength": 27}, "d": {"pattern": "^[a-z ]{0,30}é?$"}}, "required": ["c"]})";
  const std::vector<Pattern> patterns = {
      thought_then(Pattern::value(schema)),
      Pattern::value(schema, engine::Notation::kXmlParameters),
      Pattern::value(schema, engine::Notation::kGemma),
      Pattern::free_text({"name", "a_", "é"}),
      Pattern::gbnf(R"(root ::= [a-z]{2,25} [^日]{0,3} !<think> [ -~]{3})"),
  };
  std::mt19937 random(2);
  for (const Pattern& pattern : patterns) {
    for (int i = 0; i < 4; ++i) CHECK(small().walk({.pattern = pattern}, random, /*tries_every_token=*/true));
  }
}

TEST_CASE("A mask is right at every distance from a count's limits") {
  constexpr int kMaxLength = 300;
  const auto constraint = small().start(GENERATE(Pattern::value(R"({"type": "string", "maxLength": 300})"),
                                                 Pattern::gbnf(R"(root ::= ["] [^"]{0,300} ["] ","?)"),
                                                 Pattern::gbnf(R"(root ::= ["] [^"]{150,300} ["] ","?)")));
  feed(*constraint, {"\""});
  for (int length = 0; length <= kMaxLength; ++length) {
    Tokens accepted;
    for (TokenId token = 0; token < small().vocab_size; ++token) {
      if (!constraint->accept(token)) continue;
      accepted.push_back(token);
      constraint->roll_back(1);
    }
    REQUIRE(small().allowed(*constraint) == accepted);
    REQUIRE(constraint->accept('x') == (length < kMaxLength));
  }
}

TEST_CASE("Rolling back restores the mask, also when old states have been freed") {
  constexpr int kNumCharacters = 12'000;  // each makes states of its own, some 12 MB of them
  const auto constraint = small().start(Pattern::value(R"({"items": {"type": "string", "maxLength": 12000}})"));
  feed(*constraint, {"[", "\""});
  int num_refused = 0;
  for (int written = 0; written < kNumCharacters; written += 5) {
    const int num_drafts = std::min(15, kNumCharacters - written);
    for (int i = 0; i < num_drafts; ++i) num_refused += constraint->accept('x') ? 0 : 1;
    constraint->roll_back(num_drafts - 5);
  }
  CHECK(num_refused == 0);
  const Tokens at_limit = small().allowed(*constraint);
  CHECK(at_limit == Tokens{'"', small().token("\",")});
  feed(*constraint, {"\"", "]", "<|im_end|>"});
  constraint->roll_back(3);
  CHECK(small().allowed(*constraint) == at_limit);
}

TEST_CASE("Threads share a compiler") {
  const GrammarRig rig(grammar_vocabulary());
  std::vector<std::future<int>> counts(4);
  for (std::future<int>& count : counts) {
    count = std::async(std::launch::async, [&] {
      int num_matches = 0;
      for (int i = 0; i < 150; ++i) num_matches += rig.matches(Pattern::literal(std::to_string(i)), "149") ? 1 : 0;
      return num_matches;
    });
  }
  for (std::future<int>& count : counts) CHECK(count.get() == 1);
}

TEST_CASE("A spent budget forces the closing, once") {
  const auto constraint = start_budget({.max_tokens = 2, .closing = "\n</think>\n\n", .other_ends = {"</think>"}});
  feed(*constraint, {"The"});
  CHECK(small().allowed(*constraint).empty());
  feed(*constraint, {" word"});
  for (const char* piece : {"\n", "</think>", "\n\n"}) {
    CHECK(small().allowed(*constraint) == Tokens{small().token(piece)});
    CHECK_FALSE(constraint->accept(kEnd));
    feed(*constraint, {piece});
  }
  feed(*constraint, {"The", "The", "The"});
  CHECK(small().allowed(*constraint).empty());
  constraint->roll_back(5);
  CHECK(small().allowed(*constraint) == Tokens{small().token("</think>")});
}

TEST_CASE("A budget counts from the opening to an end, however tokens cut them") {
  const engine::ReasoningBudget budget = {4, "<think>", "</think>", {"<tool_call>"}};
  const auto is_forced_after = [&](const std::vector<std::string>& pieces) {
    const auto constraint = start_budget(budget);
    feed(*constraint, pieces);
    return !small().allowed(*constraint).empty();
  };
  CHECK_FALSE(is_forced_after({"a", "a", "a", "a", "a", "a"}));
  CHECK_FALSE(is_forced_after({"a", "<", "think", ">\n", "a", "a", "a"}));
  CHECK(is_forced_after({"a", "<", "think", ">\n", "a", "a", "a", "a"}));
  CHECK_FALSE(is_forced_after({"<think>", ".</", "think", ">\n", "<think>", "a", "a", "a", "a"}));
  CHECK_FALSE(is_forced_after({"<think>", "<tool", "_call>", "a", "a", "a"}));
  CHECK_FALSE(is_forced_after({"<tool", "_call>", "<think>", "a", "a", "a", "a"}));
}

TEST_CASE("A forced closing finishes what the model has begun") {
  const auto with_pattern = GENERATE(false, true);
  const std::optional<Pattern> pattern =
      with_pattern ? std::optional(thought_then(Pattern::literal("z"))) : std::nullopt;
  const auto in_marker = start_budget({.max_tokens = 1, .closing = "</think>"}, pattern);
  feed(*in_marker, {".</"});
  CHECK(small().allowed(*in_marker) == Tokens{small().token("think")});

  const auto in_character = start_budget({.max_tokens = 1, .closing = "</think>"}, pattern);
  feed(*in_character, {"\xE6\x97"});
  CHECK(small().allowed(*in_character).size() == 64);
  feed(*in_character, {"\xA5"});
  CHECK(small().allowed(*in_character) == Tokens{small().token("</think>")});
  feed(*in_character, {"</think>"});
  CHECK(small().allowed(*in_character) == (with_pattern ? Tokens{'z'} : Tokens{}));
}

TEST_CASE("Random replies keep to both a budget and a pattern") {
  std::mt19937 random(3);
  for (int max_tokens = 0; max_tokens < 8; ++max_tokens) {
    const engine::ReplyRules rules = {thought_then(Pattern::literal("z")),
                                      {{.max_tokens = max_tokens, .closing = "</think>"}}};
    const std::string text = small().walk(rules, random, /*tries_every_token=*/true).value();
    CHECK(engine::is_valid_utf8(text));
    CHECK(text.substr(text.find("</think>")) == "</think>z");
    CHECK(text.find("</think>") <= 25U * max_tokens);
  }
}

TEST_CASE("free text ends at a marker that begins inside another") {
  engine::grammar::WorkLimit work;
  const std::vector<std::string> markers = {"aab", "abac", "bacb", "ccc", "cbca", "bc"};
  const engine::grammar::Automaton automaton = engine::grammar::texts_without(markers, work);
  std::vector<std::string> texts = {""};
  for (size_t i = 0; texts[i].size() < 6; ++i) {
    for (const char letter : {'a', 'b', 'c', 'd'}) texts.push_back(texts[i] + letter);
  }
  for (const std::string& text : texts) {
    const auto is_inside = [&](const std::string& marker) { return text.find(marker) != std::string::npos; };
    if (automaton.matches(text) == std::ranges::any_of(markers, is_inside)) FAIL(text);
  }
}

TEST_CASE("remembered grammars are bounded by their bytes") {
  constexpr size_t kMebibyte = size_t{1} << 20U;
  engine::grammar::RecentNetworks recent;
  const auto network = std::make_shared<engine::grammar::Network>();
  for (const char* key : {"a", "b", "c"}) recent.add(key, network, 11 * kMebibyte);
  recent.add("huge", network, 32 * kMebibyte);
  CHECK((recent.find("b") && recent.find("c")));
  CHECK_FALSE((recent.find("a") || recent.find("huge")));
}

}  // namespace
}  // namespace outrider::test
