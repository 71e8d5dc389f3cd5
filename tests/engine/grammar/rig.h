// A compiler with a vocabulary, and ways to try what it makes.
#pragma once

#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "engine/grammar/compiler.h"

namespace outrider::test {

// Every byte, pieces that cross the borders of strings, markers and characters, and some control tokens.
engine::Metadata grammar_vocabulary();

class GrammarRig {
 public:
  explicit GrammarRig(const engine::Metadata& vocabulary);
  // With grammar_vocabulary().
  static const GrammarRig& shared();

  // The first with this text.
  [[nodiscard]] TokenId token(std::string_view piece) const;
  [[nodiscard]] TokenId end_token() const { return *tokenizer.eos(); }
  [[nodiscard]] std::unique_ptr<engine::TokenConstraint> start(const engine::Pattern& pattern) const;
  // Empty if all are allowed.
  [[nodiscard]] std::vector<TokenId> allowed(engine::TokenConstraint& constraint) const;

  // Whether the text is a whole reply, token by token. Throws if the mask and `accept` disagree.
  [[nodiscard]] bool matches(const engine::Pattern& pattern, std::string_view text) const;
  // The message of the GrammarError, or "" if there is none.
  [[nodiscard]] std::string error(const engine::Pattern& pattern) const;
  // A random reply, or none if it gets long. Throws if an allowed token is not accepted, and with `tries_every_token`
  // also if another one is.
  [[nodiscard]] std::optional<std::string> walk(const engine::ReplyRules& rules, std::mt19937& random,
                                                bool tries_every_token) const;

  engine::Tokenizer tokenizer;
  int vocab_size;  // a few more than the tokenizer has, as with real models
  engine::GrammarCompiler compiler;
};

}  // namespace outrider::test
