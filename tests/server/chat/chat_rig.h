// A chat without a model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "server/chat/chat.h"

namespace outrider::test {

// The bytes, and these as tokens of their own.
[[nodiscard]] engine::Metadata vocabulary_with(const std::vector<std::string>& pieces, bool are_control);
// Its only markers are those of ChatML.
[[nodiscard]] const engine::Tokenizer& plain_tokenizer();
// It has a control token for each marker of every family.
[[nodiscard]] const engine::Tokenizer& marker_tokenizer();

// `family` is a key of small_templates(), or else a template's source.
[[nodiscard]] server::Chat chat_for(const std::string& family, const engine::Tokenizer& tokenizer = plain_tokenizer(),
                                    const config::ChatSettings& settings = {});

[[nodiscard]] nlohmann::ordered_json declare(const std::string& name, const std::string& parameters = "null");
[[nodiscard]] server::ChatRequest question();
// With the tools get(n: integer), get_all() and write(text: string).
[[nodiscard]] server::ChatRequest question_with_tools();

// Pieces of one kind joined, as in "think[Hm.]text[Yes.]call[get]arguments[{}]".
[[nodiscard]] std::string describe(std::span<const server::ReplyPiece> pieces);
[[nodiscard]] std::vector<server::ReplyPiece> parse(const server::PreparedChat& prepared,
                                                    std::span<const TokenId> tokens);
[[nodiscard]] std::vector<TokenId> byte_tokens(std::string_view text);

}  // namespace outrider::test
