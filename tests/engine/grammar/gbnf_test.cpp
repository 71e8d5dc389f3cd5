#include "tests/catch.h"
#include "tests/engine/grammar/rig.h"
#include "tests/engine/text/small_vocabulary.h"

namespace outrider::test {
namespace {

using engine::Pattern;

bool derives(const std::string& grammar, const std::string& text) {
  return GrammarRig::shared().matches(Pattern::gbnf(grammar), text);
}
std::string gbnf_error(const std::string& grammar) { return GrammarRig::shared().error(Pattern::gbnf(grammar)); }

TEST_CASE("GBNF's constructs match what they should") {
  struct Case {
    std::string grammar;
    std::vector<std::string> good, bad;
  };
  const std::vector<Case> cases = {
      {R"(root ::= "yes" | "no" | )", {"yes", "no", ""}, {"ye", "yesno"}},
      {R"(root ::= "\x41\u00e9\U0001F600\t\r\n\\\"\[\]\-")", {"Aé😀\t\r\n\\\"[]-"}, {"A"}},
      {R"(root ::= [a-cé-ü_-] [^a-z\n] .)",
       {"b日\n", "-A😀", "ö0x"},
       {"d0x", "aax", "a\nx", "aA\xFF", "aA\xED\xA0\x80"}},
      {R"(root ::= "a"* "b"+ "c"?)", {"b", "aabbc"}, {"", "ac", "bcc"}},
      {R"(root ::= "ab"{2} "c"{ 1 , 3 } "d"{2,} "e"{0})",
       {"ababcdd", "ababcccdddd"},
       {"abcdd", "ababccccdd", "ababcd"}},
      {R"(root ::= ("a"? "b"?){3,4} "!")", {"!", "aaaa!", "abababab!"}, {"aaaaa!"}},
      {R"(root ::= ("a"{2}){2,3} ("b"*)*)", {"aaaa", "aaaaaabb"}, {"aa", "aaaaa"}},
      {R"(root ::= "x"{3,2000000000})", {"xxx", "xxxxxxxx"}, {"xx"}},
      {"# sums\nroot ::=\n  term ( # more\n \"+\" term )* # end\n\nterm ::= [0-9] |\n \"(\" root \")\"",
       {"1", "(1+(2))+3"},
       {"(1", "1+", "1)"}},
      {"\xEF\xBB\xBFroot ::= a-1 b_2\r\na-1 ::= \"#\"\r\n  | \"x\"\r\nb_2 ::= \"y\"\r\n", {"#y", "xy"}, {"y"}},
      {"root ::= \"a\"\nroot ::= \"b\"", {"b"}, {"a"}},
      {"root ::= gap gap \"x\" gap\ngap ::= (\" \" gap)?", {"x", "   x "}, {" "}},
      {R"(root ::= "a" root "a" | "b" root "b" | [ab]?)", {"", "abba", "abababa"}, {"ab", "abbaa"}},
  };
  for (const auto& [grammar, good, bad] : cases) {
    INFO(grammar);
    for (const std::string& text : good) {
      INFO(text);
      CHECK(derives(grammar, text));
    }
    for (const std::string& text : bad) {
      INFO(text);
      CHECK_FALSE(derives(grammar, text));
    }
    std::mt19937 random(1);
    static_cast<void>(
        GrammarRig::shared().walk({.pattern = Pattern::gbnf(grammar)}, random, /*tries_every_token=*/true));
  }
}

TEST_CASE("GBNF can name tokens") {
  const GrammarRig& rig = GrammarRig::shared();
  const auto constraint = rig.start(Pattern::gbnf("root ::= <think> !<|channel|>* <|channel|> <[97-98,100]>"));
  CHECK(rig.allowed(*constraint) == std::vector<TokenId>{kThink});
  REQUIRE(constraint->accept(kThink));
  for (const TokenId token : {TokenId{kStart}, rig.token("日本")}) CHECK(constraint->accept(token));
  for (const TokenId token : {kEnd, kPad}) CHECK_FALSE(constraint->accept(token));
  REQUIRE(constraint->accept(rig.token("<|channel|>")));
  CHECK(rig.allowed(*constraint) == std::vector<TokenId>{'a', 'b', 'd'});
}

TEST_CASE("A fault in GBNF is named with its place") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"root ::= \"é\" item\n", "line 1, column 14: the rule 'item' is not defined"},
      {"start ::= \"a\"", "no rule named 'root'"},
      {"", "no rule named 'root'"},
      {"root ::= a\n\na = \"x\"", "line 3, column 3: expected ::="},
      {"root ::= \"abc", "column 10: the string is not closed"},
      {"root ::= [abc", "column 10: the character class is not closed"},
      {"root ::= [z-a]", "matches nothing"},
      {"root ::= (\"a\"", "expected )"},
      {"root ::= \"a\")", "expected the end of the rule"},
      {"root ::= *", "column 10"},
      {R"(root ::= "\q")", "column 11: unknown escape"},
      {R"(root ::= "\u12")", "expected 4 hexadecimal digits"},
      {R"(root ::= "\uD800")", "no Unicode character"},
      {"root ::= \"a\"{3,2}", "out of order"},
      {"root ::= \"a\"{99999999999}", "too large"},
      {"root ::= \"\xFF\"", "column 11: this is not UTF-8"},
      {"root ::= <nothing>", "no such token"},
      {"root ::= <[5-99999]>", "no such token"},
      {"root ::= root \"a\" | \"b\"", "'root' is left-recursive"},
      {"root ::= sum\nsum ::= \" \"? (sum \"+\"){0,2} \"1\"", "'sum' is left-recursive"},
  };
  for (const auto& [grammar, message] : cases) CHECK_THAT(gbnf_error(grammar), ContainsSubstring(message));
}

TEST_CASE("GBNF past the limits is refused") {
  CHECK_THAT(gbnf_error("root ::= " + std::string(100'000, '(')), ContainsSubstring("nested"));
  CHECK_THAT(gbnf_error("root ::= \"a\"" + std::string(100'000, '?')), ContainsSubstring("quantifiers"));
  CHECK_THAT(gbnf_error("root ::= \"" + std::string(1 << 20, 'a') + "\""), ContainsSubstring("1 MiB"));
}

TEST_CASE("A long chain of rules needs no deep stack") {
  std::string grammar = "root ::= r0\nr20000 ::= \"x\"\n";
  for (int i = 0; i < 20'000; ++i) grammar += "r" + std::to_string(i) + " ::= r" + std::to_string(i + 1) + "\n";
  CHECK(derives(grammar, "x"));
}

TEST_CASE("An ambiguous grammar does not multiply its stacks") {
  // There are 2^100 ways to read the first half.
  const std::string grammar = R"g(root ::= "(" root ")" | "(" root "]" | "x")g";
  CHECK(derives(grammar, std::string(100, '(') + "x" + std::string(50, ')') + std::string(50, ']')));
  CHECK_FALSE(derives(grammar, std::string(100, '(') + "x" + std::string(99, ')')));
}

TEST_CASE("A grammar with too many readings loses some, and still leads to a match") {
  std::string grammar = R"(root ::= "a" ("b")";
  for (int i = 0; i < 60'000; ++i) grammar += R"(|"b")";
  CHECK(derives(grammar + ")", "ab"));
}

TEST_CASE("A rule that never ends goes on") {
  const GrammarRig& rig = GrammarRig::shared();
  const auto constraint = rig.start(Pattern::gbnf(R"(root ::= "z" root)"));
  REQUIRE(constraint->accept('z'));
  CHECK(rig.allowed(*constraint) == std::vector<TokenId>{'z'});
}

}  // namespace
}  // namespace outrider::test
