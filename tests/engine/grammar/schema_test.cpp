// Notations, refusals and limits. test_schemas.py compares the keywords themselves with a validator.
#include "tests/catch.h"
#include "tests/engine/grammar/rig.h"

namespace outrider::test {
namespace {

using engine::Notation;
using engine::Pattern;

constexpr const char* kToolSchema = R"({"type": "object", "required": ["path"], "properties": {
    "path": {"type": "string"}, "mode": {"enum": ["r", "r+"]}, "count": {"type": "integer", "maximum": 10},
    "options": {"type": "object", "additionalProperties": {"type": "array", "items": {"type": "string"}}}}})";

bool fits(const std::string& schema, const std::string& text, Notation notation = Notation::kJson,
          bool is_strict = true) {
  return GrammarRig::shared().matches(Pattern::value(schema, notation, is_strict), text);
}
std::string schema_error(const std::string& schema) { return GrammarRig::shared().error(Pattern::value(schema)); }

std::string parameter(const std::string& key, const std::string& value) {
  return "<parameter=" + key + ">\n" + value + "\n</parameter>\n";
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST_CASE("XML parameters are raw, and come in any order but once") {
  const auto is_call = [](const std::string& text) { return fits(kToolSchema, text, Notation::kXmlParameters); };
  const std::string path = parameter("path", "a \"b\"\n<p>1</parameter>\\ 日本\n");
  CHECK(is_call(path));
  CHECK(is_call(parameter("path", "")));
  CHECK(is_call(parameter("count", "10") + parameter("mode", "r+") + path + parameter("options", R"({"x": ["y"]})")));
  CHECK_FALSE(is_call(parameter("mode", "r")));
  CHECK_FALSE(is_call(path + path));
  CHECK_FALSE(is_call(path + parameter("mode", "\"r\"")));
  CHECK_FALSE(is_call(path + parameter("count", "11")));
  CHECK_FALSE(is_call(path + parameter("other", "1")));
  CHECK_FALSE(is_call(parameter("path", "</parameter>")));
  CHECK(fits(R"({"type": "object", "properties": {}})", "", Notation::kXmlParameters));
  CHECK(fits("{}", parameter("any", "thing"), Notation::kXmlParameters));
}

TEST_CASE("Gemma's notation has bare keys and its own quotes") {
  const auto is_call = [](const std::string& text) { return fits(kToolSchema, text, Notation::kGemma); };
  CHECK(is_call(R"({count:3,mode:<|"|>r<|"|>,options:{x:[<|"|>y<|"|>,<|"|><|"|>]},path:<|"|>a "b" \ <|"|>})"));
  CHECK_FALSE(is_call(R"({path: <|"|>a<|"|>})"));
  CHECK_FALSE(is_call(R"({path:"a"})"));
  CHECK_FALSE(is_call(R"({path:<|"|>a<|"|>b<|"|>})"));
  CHECK_FALSE(is_call(R"({path:<|"|>a<|"|>,})"));
}

TEST_CASE("Strict JSON keeps the schema's order") {
  CHECK(fits(kToolSchema, R"({"path": "a", "count": 1})"));
  CHECK_FALSE(fits(kToolSchema, R"({"count": 1, "path": "a"})"));
  CHECK(fits(kToolSchema, R"({"count": 1, "path": "a"})", Notation::kJson, /*is_strict=*/false));
}

TEST_CASE("No separator is allowed once every member has come") {
  const GrammarRig& rig = GrammarRig::shared();
  const auto constraint =
      rig.start(Pattern::value(R"({"properties": {"a": {"const": 1}, "b": false}})", Notation::kGemma));
  for (const char byte : std::string("{a:1")) REQUIRE(constraint->accept(byte));
  CHECK(rig.allowed(*constraint) == std::vector<TokenId>{'}'});
}

TEST_CASE("White space and digits cannot go on for ever") {
  CHECK(fits("{}", "[\n" + std::string(40, ' ') + "1]"));
  CHECK_FALSE(fits("{}", "[\n" + std::string(41, ' ') + "1]"));
  CHECK_FALSE(fits("{}", "[\n\n\n1]"));
  CHECK_FALSE(fits("{}", "[] "));
  CHECK_FALSE(fits("{}", std::string(21, '1')));
  CHECK_FALSE(fits("{}", "0." + std::string(21, '1')));
}

TEST_CASE("What cannot be enforced is refused by its place, or left out") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"type": "array", "uniqueItems": true})", "/uniqueItems': 'uniqueItems' is not supported"},
      {R"({"contains": {}})", "/contains'"},
      {R"({"if": {}, "then": {}})", "/if'"},
      {R"({"not": {"type": "string"}})", "/not'"},
      {R"({"dependentRequired": {"a": ["b"]}})", "/dependentRequired'"},
      {R"({"unevaluatedProperties": false})", "/unevaluatedProperties'"},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "/oneOf': a value could fit two"},
      {R"({"format": "postcode"})", "/format': the format 'postcode' is unknown"},
      {R"({"pattern": "(a)\\1"})", "/pattern': backreferences"},
      {R"({"pattern": "a(?=b)b"})", "/pattern': a lookahead"},
      {R"({"pattern": "[a"})", "/pattern': it ends too early"},
      {R"({"pattern": "^((a{999}){999}){999}$"})", "/pattern': it is too complex"},
      {R"({"patternProperties": {"\\bx": {}}})", "word boundaries"},
      {R"({"type": "object", "minProperties": 2})", "/minProperties'"},
      {R"({"multipleOf": 0})", "/multipleOf': it must be above 0"},
      {R"({"$ref": "other.json#/a"})", "/$ref': 'other.json#/a' is not in this schema"},
      {R"({"$ref": "#/properties/a~1b"})", "': it is defined as itself"},
      {R"({"type": "str"})", "/type': its value is not valid"},
      {R"({"required": true})", "/required'"},
      {R"({"maxLength": -1})", "/maxLength'"},
      {"7", "': a schema must be an object or a boolean"},
  };
  for (const auto& [part, message] : cases) {
    const std::string schema = R"({"properties": {"a/b": )" + part + "}}";
    CHECK_THAT(schema_error(schema), ContainsSubstring("'#/properties/a~1b") && ContainsSubstring(message));
    CHECK(fits(schema, "{}", Notation::kJson, /*is_strict=*/false));
  }
  const std::string loose = R"({"items": {"type": "integer"}, "uniqueItems": true})";
  CHECK(fits(loose, "[1,1]", Notation::kJson, /*is_strict=*/false));
  CHECK_FALSE(fits(loose, "[true]", Notation::kJson, /*is_strict=*/false));
}

TEST_CASE("A schema that nothing fits is refused") {
  for (const char* schema : {"false", R"({"enum": []})", R"({"type": "integer", "minimum": 1.2, "maximum": 1.8})",
                             R"({"pattern": "^a{3}$", "maxLength": 2})", R"({"minItems": 2, "maxItems": 1})",
                             R"({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}})"}) {
    CHECK(schema_error(schema) == "no value can fit the schema");
    CHECK_FALSE(GrammarRig::shared().error(Pattern::value(schema, Notation::kGemma)).empty());
  }
}

TEST_CASE("A schema past the limits is refused") {
  CHECK_THAT(schema_error("{"), ContainsSubstring("not valid JSON"));
  CHECK_THAT(schema_error(repeated(R"({"items":)", 10'000)), ContainsSubstring("nested more than 128"));
  CHECK_THAT(schema_error(R"({"enum": [)" + repeated("0,", 100'000) + "0]}"),
             ContainsSubstring("more than 100000 values"));
  CHECK_THAT(schema_error(R"({"pattern": ")" + repeated("(", 10'000) + "\"}"), ContainsSubstring("nested too deeply"));
  // Each choice doubles the combinations.
  CHECK_THAT(schema_error(R"({"allOf": [)" + repeated(R"({"anyOf": [{"minimum": 1}, {"minimum": 2}]},)", 60) + "{}]}"),
             ContainsSubstring("too complex"));
}

TEST_CASE("Large counts cost nothing") {
  const std::string schema =
      R"({"items": {"pattern": "^[a-z]+$", "maxLength": 2000000000}, "maxItems": 1e30, "minItems": 2})";
  CHECK(fits(schema, R"(["a", "bc"])"));
  CHECK_FALSE(fits(schema, R"(["a"])"));
}

}  // namespace
}  // namespace outrider::test
