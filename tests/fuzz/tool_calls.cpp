// Input: a chat template, from which the syntax is recognised; a tool's parameters; and the model's reply.
#include "server/chat/chat.h"
#include "tests/engine/text/small_vocabulary.h"
#include "tests/fuzz/fuzz.h"

void outrider::fuzz::try_input(std::string_view input) {
  using Json = nlohmann::ordered_json;
  static const engine::Tokenizer tokenizer(test::small_vocabulary());
  const auto [source, schema, reply] = split<3>(input);
  const server::Chat chat({.chat_template = source, .vocab_size = tokenizer.vocab_size()}, tokenizer, {});
  // A request's JSON is never nested this deeply.
  if (!chat.fault().empty() || schema.size() > 1000 || !Json::accept(schema)) return;
  server::ChatRequest request{.messages = {{.role = "user", .content = "hi"}}, .stop_strings = {"STOP"}};
  request.tools.push_back({{"type", "function"}, {"function", {{"name", "f"}, {"parameters", Json::parse(schema)}}}});
  server::PreparedChat prepared;
  try {
    prepared = chat.prepare(request);
  } catch (const server::ChatError&) {
    return;
  }

  const auto parser = prepared.make_parser();
  std::vector<server::ReplyPiece> pieces;
  for (const TokenId token : tokenizer.encode(reply)) parser->add(token, pieces);
  parser->finish(pieces);
  bool has_call = false;
  for (const server::ReplyPiece& piece : pieces) {
    require(!piece.text.empty() && engine::is_valid_utf8(piece.text), "a piece is valid UTF-8, and not empty");
    has_call = has_call || piece.kind == server::ReplyPiece::Kind::kCall;
    require(has_call || piece.kind != server::ReplyPiece::Kind::kArguments, "arguments follow a call");
  }
}
