#include "tests/server/chat/chat_rig.h"

#include <array>

#include "tests/engine/text/small_vocabulary.h"
#include "tests/server/chat/small_templates.h"

namespace outrider::test {

engine::Metadata vocabulary_with(const std::vector<std::string>& pieces, bool are_control) {
  namespace keys = engine::tokenizer_keys;
  engine::Metadata metadata = small_vocabulary();
  std::vector<std::string> tokens = *metadata.texts(keys::kTokens);
  std::vector<int64_t> types = *metadata.integers(keys::kTokenTypes);
  tokens.insert(tokens.end(), pieces.begin(), pieces.end());
  types.resize(tokens.size(),
               static_cast<int64_t>(are_control ? engine::TokenType::kControl : engine::TokenType::kUserDefined));
  metadata.set(keys::kTokens, tokens);
  metadata.set(keys::kTokenTypes, types);
  return metadata;
}

const engine::Tokenizer& plain_tokenizer() {
  static const engine::Tokenizer tokenizer(small_vocabulary());
  return tokenizer;
}

const engine::Tokenizer& marker_tokenizer() {
  static const engine::Tokenizer tokenizer(
      vocabulary_with({"</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<|eom_id|>", "<|channel>",
                       "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|tool_response>", "<|start|>",
                       "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"},
                      /*are_control=*/true));
  return tokenizer;
}

server::Chat chat_for(const std::string& family, const engine::Tokenizer& tokenizer,
                      const config::ChatSettings& settings) {
  const auto known = small_templates().find(family);
  return {{.chat_template = known == small_templates().end() ? family : known->second}, tokenizer, settings};
}

nlohmann::ordered_json declare(const std::string& name, const std::string& parameters) {
  return {{"type", "function"},
          {"function", {{"name", name}, {"parameters", nlohmann::ordered_json::parse(parameters)}}}};
}

server::ChatRequest question() { return {.messages = {{.role = "user", .content = "Hi"}}}; }

server::ChatRequest question_with_tools() {
  server::ChatRequest request = question();
  const auto only = [](const std::string& key, const std::string& type) {
    return R"({"properties": {")" + key + R"(": {"type": ")" + type + R"("}}, "required": [")" + key +
           R"("], "additionalProperties": false})";
  };
  request.tools = {declare("get", only("n", "integer")), declare("get_all"), declare("write", only("text", "string"))};
  return request;
}

std::string describe(std::span<const server::ReplyPiece> pieces) {
  constexpr std::array kNames = {"think[", "text[", "call[", "arguments["};
  std::string text;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (i > 0 && pieces[i].kind == pieces[i - 1].kind) {
      text.pop_back();
    } else {
      text += kNames[static_cast<size_t>(pieces[i].kind)];
    }
    (text += pieces[i].text) += ']';
  }
  return text;
}

std::vector<server::ReplyPiece> parse(const server::PreparedChat& prepared, std::span<const TokenId> tokens) {
  const std::unique_ptr<server::ReplyParser> parser = prepared.make_parser();
  std::vector<server::ReplyPiece> pieces;
  for (const TokenId token : tokens) parser->add(token, pieces);
  parser->finish(pieces);
  return pieces;
}

std::vector<TokenId> byte_tokens(std::string_view text) {
  std::vector<TokenId> tokens;
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
  return tokens;
}

}  // namespace outrider::test
