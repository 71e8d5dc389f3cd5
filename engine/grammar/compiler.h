// From a pattern to a constraint on one model's tokens.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/constraint.h"
#include "engine/grammar/pattern.h"
#include "engine/text/tokenizer.h"

namespace outrider::engine {

// A grammar or schema is malformed, past a limit, or cannot be enforced. The message names the place or the feature.
class GrammarError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Once reasoning has lasted `max_tokens`, the reply is made to go on with `closing`.
struct ReasoningBudget {
  int max_tokens = 0;
  std::string opening;                  // the text that starts reasoning; empty if the prompt has started it
  std::string closing;                  // the text that ends it
  std::vector<std::string> other_ends;  // texts that end it too, such as the start of a call
};

struct ReplyRules {
  std::optional<Pattern> pattern;  // of the whole reply; an end token may come only where it is complete
  std::optional<ReasoningBudget> reasoning_budget;
  std::vector<TokenId> end_tokens;  // as in Request
};

// Safe to use from many threads. Making one is cheap: the vocabulary's tables are built on first use.
class GrammarCompiler {
 public:
  // The tokenizer must outlive this and its constraints. `vocab_size` is that of the logits, which may be larger.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size);
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;
  ~GrammarCompiler();

  // Null for rules that limit nothing. Recent results are remembered. Throws GrammarError.
  [[nodiscard]] std::shared_ptr<const ConstraintSource> compile(const ReplyRules& rules) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::engine
