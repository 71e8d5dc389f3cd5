// Input: a GBNF grammar or, if it starts with a brace, a JSON Schema; and bytes that choose among the allowed tokens.
#include "engine/grammar/compiler.h"
#include "tests/engine/text/small_vocabulary.h"
#include "tests/fuzz/fuzz.h"

namespace outrider::fuzz {
namespace {

void follow_constraint(engine::TokenConstraint& constraint, const engine::Tokenizer& tokenizer, std::string_view dice) {
  const int vocab_size = tokenizer.vocab_size();
  std::vector<uint32_t> mask((vocab_size + 31) / 32);
  for (const char die : dice) {
    if (!constraint.fill_mask(mask)) std::ranges::fill(mask, ~uint32_t{0});
    std::vector<TokenId> allowed;
    for (TokenId token = 0; token < vocab_size; ++token) {
      if (((mask[token / 32] >> (token % 32)) & 1U) != 0) allowed.push_back(token);
    }
    require(!allowed.empty(), "some token may come next");
    const TokenId token = allowed[static_cast<unsigned char>(die) % allowed.size()];
    require(constraint.accept(token), "an allowed token is accepted");
    if (std::ranges::count(tokenizer.end_tokens(), token) > 0) return;
  }
}

}  // namespace

void try_input(std::string_view input) {
  static const engine::Tokenizer tokenizer(test::small_vocabulary());
  const auto [text, dice] = split<2>(input);
  const auto notation = static_cast<engine::Notation>(dice.size() % 3);
  const engine::Pattern pattern = text.starts_with('{') ? engine::Pattern::value(text, notation, dice.size() % 2 == 0)
                                                        : engine::Pattern::gbnf(text);
  const engine::GrammarCompiler compiler(tokenizer, tokenizer.vocab_size());
  std::shared_ptr<const engine::ConstraintSource> source;
  try {
    source = compiler.compile({.pattern = pattern});
  } catch (const engine::GrammarError&) {
    return;
  }
  if (source) follow_constraint(*source->start(), tokenizer, std::string_view(dice).substr(0, 64));
}

}  // namespace outrider::fuzz
