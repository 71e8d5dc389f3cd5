#include "engine/grammar/compiler.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "engine/grammar/pattern_constraint.h"
#include "engine/grammar/pattern_network.h"
#include "engine/grammar/reasoning_budget.h"

namespace outrider::engine {
namespace grammar {

// The networks that were used last. An agent sends the same tools with every turn.
class RecentNetworks {
 public:
  std::shared_ptr<const Network> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) { return entry.key == key; });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->network;
  }

  void add(std::string key, std::shared_ptr<const Network> network, size_t num_network_bytes) {
    const std::lock_guard lock(mutex_);
    const size_t num_bytes = key.size() + num_network_bytes;
    entries_.push_front({std::move(key), std::move(network), num_bytes});
    num_bytes_ += num_bytes;
    for (; entries_.size() > kMaxEntries || num_bytes_ > kMaxBytes; entries_.pop_back()) {
      num_bytes_ -= entries_.back().num_bytes;
    }
  }

 private:
  static constexpr size_t kMaxEntries = 128;
  static constexpr size_t kMaxBytes = size_t{64} << 20U;

  struct Entry {
    std::string key;
    std::shared_ptr<const Network> network;
    size_t num_bytes;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  // the newest first
  size_t num_bytes_ = 0;
};

}  // namespace grammar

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
