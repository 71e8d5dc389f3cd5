#include <random>

#include "engine/text/utf8.h"
#include "server/chat/json_scanner.h"
#include "tests/catch.h"
#include "tests/engine/text/small_vocabulary.h"
#include "tests/server/chat/chat_rig.h"
#include "tests/server/chat/sample_replies.h"
#include "tests/server/chat/small_templates.h"

namespace outrider::test {
namespace {

using server::ChatRequest;
using server::ReplyPiece;

std::string split(const std::string& family, const std::string& reply,
                  const ChatRequest& request = question_with_tools()) {
  return describe(parse(chat_for(family).prepare(request), byte_tokens(reply)));
}

// What has come out before the reply ends.
std::string split_so_far(const std::string& family, const std::string& reply,
                         const ChatRequest& request = question_with_tools()) {
  const auto parser = chat_for(family).prepare(request).make_parser();
  std::vector<ReplyPiece> pieces;
  for (const TokenId token : byte_tokens(reply)) parser->add(token, pieces);
  return describe(pieces);
}

std::vector<SampleReply> all_replies() {
  std::vector<SampleReply> replies = well_formed_replies();
  for (const SampleReply& reply : odd_replies()) replies.push_back(reply);
  return replies;
}

TEST_CASE("replies are split alike whether markers are control tokens or span ordinary ones") {
  for (const SampleReply& reply : all_replies()) {
    INFO(reply.family << ": " << reply.text);
    CHECK(split(reply.family, reply.text) == reply.split);
  }
  for (const SampleReply& reply : well_formed_replies()) {
    INFO(reply.family << ": " << reply.text);
    const server::PreparedChat prepared = chat_for(reply.family, marker_tokenizer()).prepare(question_with_tools());
    std::vector<TokenId> tokens = marker_tokenizer().encode(reply.text);
    tokens.push_back(prepared.rules.end_tokens.back());
    CHECK(describe(parse(prepared, tokens)) == reply.split);
  }
}

// Stretches of the family's samples, spliced together.
std::string spliced_reply(const std::vector<std::string>& samples, std::mt19937& random) {
  std::string text;
  for (size_t n = 1 + random() % 4; n > 0; --n) {
    const std::string& sample = samples[random() % samples.size()];
    text += sample.substr(random() % 2 == 0 ? 0 : random() % sample.size(), random() % 2 == 0 ? 999 : random() % 60);
  }
  return text;
}

// Adds the text's pieces to those of a vocabulary.
std::vector<TokenId> cut_up(std::string_view text, std::vector<std::string>& pieces, std::mt19937& random) {
  std::vector<TokenId> tokens;
  for (; !text.empty(); text.remove_prefix(pieces.back().size())) {
    std::string piece(text.substr(0, 1 + random() % (random() % 2 == 0 ? 5 : 60)));
    if (piece.starts_with('<') && piece.ends_with('>')) piece.pop_back();  // a whole marker may be an end token
    tokens.push_back(plain_tokenizer().vocab_size() + static_cast<TokenId>(pieces.size()));
    pieces.push_back(std::move(piece));
  }
  return tokens;
}

TEST_CASE("the split is the same however the text is cut into tokens") {
  std::mt19937 random(5);
  for (const auto& [family, source] : small_templates()) {
    std::vector<std::string> samples;
    for (const SampleReply& reply : all_replies()) {
      if (reply.family == family) samples.push_back(reply.text);
    }
    std::vector<std::string> pieces;
    std::vector<std::pair<std::string, std::vector<TokenId>>> replies;
    for (int i = 0; i < 120; ++i) {
      const std::string text = spliced_reply(samples, random);
      replies.emplace_back(text, cut_up(text, pieces, random));
    }
    const engine::Tokenizer tokenizer(vocabulary_with(pieces, /*are_control=*/false));
    const server::Chat chat = chat_for(source, tokenizer);
    for (const auto& [text, tokens] : replies) {
      ChatRequest request = question_with_tools();
      if (random() % 3 == 0) request.stop_strings = {"s.", "\n<", "Wait.\n\n"};
      request.extracts_reasoning = random() % 4 != 0;
      request.allows_parallel_calls = random() % 4 != 0;
      const server::PreparedChat prepared = chat.prepare(request);
      const std::vector<ReplyPiece> parts = parse(prepared, tokens);
      INFO(family << ": " << text);
      CHECK(describe(parts) == describe(parse(prepared, byte_tokens(text))));
      CHECK(std::ranges::all_of(
          parts, [](const auto& part) { return !part.text.empty() && engine::is_valid_utf8(part.text); }));
    }
  }
}

TEST_CASE("XML parameters have the types of the tool's schema") {
  const auto read = [](const std::string& schema, const std::string& value) {
    ChatRequest request = question();
    request.tools = {declare("f", R"({"$defs": {"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}},
                                      "properties": {"k": )" +
                                      schema + "}}")};
    const std::string text = split("qwen3.5", "</think>" + xml_call("f", "k", value), request);
    const size_t begin = text.find(':') + 1;
    return text.substr(begin, text.size() - begin - 2);
  };
  CHECK(read(R"({"type": "string"})", "123") == R"("123")");
  CHECK(read(R"({"type": "string"})", "") == R"("")");
  CHECK(read(R"({"type": "string"})", R"("a")") == R"("\"a\"")");
  CHECK(read(R"({"type": "integer"})", "123") == "123");
  CHECK(read(R"({"type": "integer"})", "many") == R"("many")");
  CHECK(read(R"({"type": "boolean"})", "True") == "true");
  CHECK(read(R"({"type": "array"})", R"([1, {"a": null}])") == R"([1, {"a": null}])");
  CHECK(read(R"({"type": ["string", "null"]})", "null") == "null");
  CHECK(read(R"({"anyOf": [{"type": "string"}, {"type": "null"}]})", "[1]") == R"("[1]")");
  CHECK(read(R"({"enum": ["1", "2"]})", "1") == R"("1")");
  CHECK(read(R"({"allOf": [{"$ref": "#/$defs/text"}]})", "true") == R"("true")");
  CHECK(read(R"({"$ref": "#/$defs/loop"})", "1.5") == "1.5");
  CHECK(read(R"({"$ref": "#/nowhere"})", "1.5.1") == R"("1.5.1")");
}

TEST_CASE("bare code is a call to the tool named python") {
  ChatRequest request = question();
  request.tools = {declare("python", R"({"properties": {"source": {"type": "string"}}})")};
  CHECK(split("functionary-v3.1", "<|python_tag|>a\nb", request) == R"(call[python]arguments[{"source":"a\nb"}])");
  CHECK(split("functionary-v3.1", R"(<|python_tag|>{"source": "a"})", request) ==
        R"(call[python]arguments[{"source": "a"}])");
}

TEST_CASE("arguments stream where sampling holds the call to its syntax") {
  const std::string begun = R"(call[write]arguments[{"text":"one\ntw])";
  const std::string xml = "<tool_call>\n<function=write>\n<parameter=text>\none\ntw";
  CHECK(split_so_far("qwen3.5", "</think>" + xml) == begun);
  CHECK(split_so_far("gemma4", "<|tool_call>call:write{text:<|\"|>one\ntw") == begun);
  for (const auto& [family, opening] :
       std::map<std::string, std::string>{{"hermes", "<tool_call>\n{\"name\": \"write\", \"arguments\": "},
                                          {"llama3", R"({"name": "write", "parameters": )"},
                                          {"functionary-v3.1", "<function=write>"},
                                          {"functionary-v3.2", "write\n"},
                                          {"harmony", "<|channel|>commentary to=functions.write<|message|>"}}) {
    CHECK(split_so_far(family, opening + R"({"text":"one\ntw)") == begun);
  }
  CHECK(split_so_far("qwen3.5", xml).empty());
  CHECK(split_so_far("hermes", R"(<tool_call>{"name":"write","arguments":{"text":"one)").empty());
}

TEST_CASE("text waits only for what may be a marker") {
  CHECK(split_so_far("hermes", "a <tool") == "text[a]");
  CHECK(split_so_far("hermes", "a <tools") == "text[a <tools]");
  CHECK(split_so_far("hermes", "a <tool ", question()) == "text[a <tool ]");
}

TEST_CASE("only calls that the request allows are calls") {
  const std::string call = hermes_call("get_all", "{}");
  ChatRequest request = question_with_tools();
  request.allows_parallel_calls = false;
  CHECK(split("hermes", call + call, request) == "call[get_all]arguments[{}]text[" + call + "]");
  request.named_tool = "get";
  for (const auto choice : {server::ToolChoice::kNone, server::ToolChoice::kNamed}) {
    request.tool_choice = choice;
    CHECK(split("hermes", call, request) == "text[" + call + "]");
  }
  CHECK(split("hermes", call, question()) == "text[" + call + "]");
}

TEST_CASE("stop strings apply to the answer only") {
  ChatRequest request = question_with_tools();
  request.stop_strings = {"END", "</"};
  const std::string reply = "END</think>EN" + xml_call("write", "text", "END") + "D. END" + xml_call("get", "n", "1");
  CHECK(split("qwen3.5", reply, request) == R"(think[END]text[EN]call[write]arguments[{"text":"END"}]text[D. ])");
  request.extracts_reasoning = false;
  CHECK(split("qwen3.5", "END</think>a END", request) == "text[END</think>a ]");

  const auto parser = chat_for("qwen3.5").prepare(request).make_parser();
  std::vector<ReplyPiece> pieces;
  for (const TokenId token : byte_tokens("END</think>EN")) parser->add(token, pieces);
  CHECK_FALSE(parser->matched_stop());
  parser->add('D', pieces);
  CHECK(parser->matched_stop() == "END");
  CHECK(parser->num_reasoning_tokens() == 11);
}

TEST_CASE("without extraction, reasoning stays in the text as it was written") {
  ChatRequest request = question_with_tools();
  request.extracts_reasoning = false;
  CHECK(split("qwen3", "<think>\nHm.\n</think>\n\nYes.", request) == "text[<think>\nHm.\n</think>\n\nYes.]");
  CHECK(split("qwen3.5", "Hm.</think>\n" + xml_call("get", "n", "1"), request) ==
        R"(text[Hm.</think>]call[get]arguments[{"n":1}])");
}

TEST_CASE("tokens outside the syntax add no text") {
  const std::vector<TokenId> tokens = {'a', kStart, 0xC3, kPad, 0xA9, 99'999, kEnd};
  CHECK(describe(parse(chat_for("hermes").prepare(question()), tokens)) == "text[aé]");
}

// If every opening were followed to the end, this would take many minutes.
TEST_CASE("a long reply of calls that never close is parsed in linear time") {
  std::string reply;
  while (reply.size() < 200'000) reply += "<tool_call><function=get><parameter=n>";
  const std::vector<ReplyPiece> pieces = parse(chat_for("qwen3.5").prepare(question_with_tools()), byte_tokens(reply));
  CHECK((describe(pieces) == "think[" + reply + "]"));
}

TEST_CASE("the JSON scanner agrees with the JSON library") {
  const std::vector<std::string> parts = {"{",       "}",       "[",   "]",     ",",  ":",   "\"a\"", "\"\\u00e9\\n\"",
                                          "\"\\x\"", "0",       "1",   "-",     ".5", "e+2", "true",  "nul",
                                          " ",       "{\"k\":", "[1,", "\"\t\""};
  std::mt19937 random(7);
  int num_valid = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string text;
    for (size_t n = 1 + random() % 4; n > 0; --n) text += parts[random() % parts.size()];
    server::chat::JsonScanner scanner;
    const bool is_valid = scanner.push(text + ' ') && scanner.is_complete();
    if (is_valid != nlohmann::ordered_json::accept(text)) FAIL(text);
    num_valid += is_valid ? 1 : 0;
  }
  CHECK(num_valid > 300);
}

}  // namespace
}  // namespace outrider::test
