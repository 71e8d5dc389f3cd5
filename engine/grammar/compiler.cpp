#include "engine/grammar/compiler.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "engine/grammar/pattern_constraint.h"
#include "engine/grammar/pattern_network.h"
#include "engine/grammar/reasoning_budget.h"
#include "engine/grammar/recent_networks.h"

namespace outrider::engine {

struct GrammarCompiler::Impl {
  Impl(const Tokenizer& model_tokenizer, int num_logits) : tokenizer(model_tokenizer), vocab_size(num_logits) {}

  std::shared_ptr<const grammar::TokenTables> token_tables() {
    const std::lock_guard lock(tables_mutex);
    if (!tables) tables = std::make_shared<grammar::TokenTables>(tokenizer, vocab_size);
    return tables;
  }

  std::shared_ptr<const grammar::Network> network(const Pattern& pattern, const std::vector<TokenId>& end_tokens) {
    std::string key = grammar::pattern_key(pattern);
    for (const TokenId token : end_tokens) key.append(" ").append(std::to_string(token));
    if (auto known = recent.find(key)) return known;
    grammar::NetworkBuilder builder;
    const grammar::RuleId root = grammar::add_pattern(builder, pattern, *token_tables(), end_tokens);
    const size_t num_bytes = builder.num_bytes();
    auto compiled = std::make_shared<const grammar::Network>(std::move(builder).finish(root));
    recent.add(std::move(key), compiled, num_bytes);
    return compiled;
  }

  const Tokenizer& tokenizer;
  int vocab_size;
  std::mutex tables_mutex;
  std::shared_ptr<const grammar::TokenTables> tables;
  grammar::RecentNetworks recent;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size)
    : impl_(std::make_unique<Impl>(tokenizer, vocab_size)) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const ConstraintSource> GrammarCompiler::compile(const ReplyRules& rules) const {
  std::shared_ptr<const ConstraintSource> source;
  if (rules.pattern) {
    std::vector<TokenId> end_tokens = rules.end_tokens.empty() ? impl_->tokenizer.end_tokens() : rules.end_tokens;
    std::erase_if(end_tokens, [&](TokenId token) { return token < 0 || token >= impl_->vocab_size; });
    if (end_tokens.empty()) throw GrammarError("the model has no end token, so it could not end a constrained reply");
    source = grammar::constrain_to(impl_->network(*rules.pattern, end_tokens), impl_->token_tables(), end_tokens);
  }
  if (!rules.reasoning_budget) return source;
  return grammar::limit_reasoning(*rules.reasoning_budget, std::move(source), impl_->token_tables());
}

}  // namespace outrider::engine
