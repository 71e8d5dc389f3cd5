#include "engine/grammar/pattern_network.h"

#include <algorithm>

#include "engine/grammar/gbnf.h"
#include "engine/grammar/schema.h"
#include "engine/grammar/text_rules.h"

namespace outrider::engine::grammar {
namespace {

void append_key(const Pattern& pattern, int depth, std::string& key) {
  constexpr int kMaxDepth = 64;
  constexpr size_t kMaxTextBytes = size_t{1} << 20U;
  constexpr size_t kMaxKeyBytes = size_t{16} << 20U;
  if (depth > kMaxDepth) throw GrammarError("the reply's pattern is nested too deeply");
  if (pattern.text.size() > kMaxTextBytes) throw GrammarError("the grammar or schema is longer than 1 MiB");
  if (key.size() > kMaxKeyBytes) throw GrammarError("the schemas are longer than 16 MiB together");
  const auto add_number = [&](auto number) { key.append(std::to_string(static_cast<int64_t>(number))).append(" "); };
  const auto add_text = [&](const std::string& text) {
    add_number(text.size());
    key += text;
  };
  add_number(pattern.kind);
  add_number(pattern.notation);
  add_number(pattern.is_strict);
  add_number(pattern.min_count);
  add_number(pattern.max_count);
  add_text(pattern.text);
  add_number(pattern.excluded.size());
  for (const std::string& marker : pattern.excluded) add_text(marker);
  add_number(pattern.parts.size());
  for (const Pattern& part : pattern.parts) append_key(part, depth + 1, key);
}

struct PatternCompiler {
  NetworkBuilder& builder;
  const TokenTables& tokens;
  std::span<const TokenId> end_tokens;

  [[nodiscard]] NodeId add(const Pattern& pattern, NodeId next) const {
    switch (pattern.kind) {
      case Pattern::Kind::kLiteral:
        return builder.spelled(pattern.text, next);
      case Pattern::Kind::kSequence:
        for (auto part = pattern.parts.rbegin(); part != pattern.parts.rend(); ++part) next = add(*part, next);
        return next;
      case Pattern::Kind::kChoice: {
        std::vector<NodeId> options;
        for (const Pattern& part : pattern.parts) options.push_back(add(part, next));
        return builder.choice(options);
      }
      case Pattern::Kind::kRepeat:
        return builder.repeat([&](NodeId end) { return add(pattern.parts.at(0), end); }, pattern.min_count,
                              pattern.max_count, next);
      default:
        // A tool's schema often stands at several places in a pattern.
        return builder.call(builder.shared_rule(pattern_key(pattern), [&](NodeId end) { return leaf(pattern, end); }),
                            next);
    }
  }

  [[nodiscard]] NodeId leaf(const Pattern& pattern, NodeId next) const {
    if (pattern.kind == Pattern::Kind::kValue) return builder.call(add_schema(builder, pattern), next);
    if (pattern.kind == Pattern::Kind::kGbnf)
      return builder.call(add_gbnf(builder, pattern.text, tokens, end_tokens), next);
    std::vector<std::string> markers = pattern.excluded;
    std::erase(markers, "");
    return one_text(builder, texts_without(markers, builder.work()), Pattern::kUnbounded, Encoding::kUtf8, next);
  }
};

}  // namespace

std::string pattern_key(const Pattern& pattern) {
  std::string key;
  append_key(pattern, 0, key);
  return key;
}

RuleId add_pattern(NetworkBuilder& builder, const Pattern& pattern, const TokenTables& tokens,
                   std::span<const TokenId> end_tokens) {
  try {
    return builder.rule([&](NodeId end) { return PatternCompiler{builder, tokens, end_tokens}.add(pattern, end); });
  } catch (const Unenforceable& error) {
    throw GrammarError(std::string("the reply's pattern cannot be enforced: ") + error.what());
  }
}

}  // namespace outrider::engine::grammar
