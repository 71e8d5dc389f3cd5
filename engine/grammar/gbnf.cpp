#include "engine/grammar/gbnf.h"

#include <map>
#include <utility>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/grammar/gbnf_scanner.h"
#include "engine/grammar/text_rules.h"

namespace outrider::engine::grammar {
namespace {

// Reads forwards while the network is built backwards, so each part is read into a piece that can add itself.
class GbnfParser {
 public:
  GbnfParser(NetworkBuilder& builder, std::string_view source, const TokenTables& tokens,
             std::span<const TokenId> end_tokens)
      : builder_(builder), scanner_(source), tokens_(tokens), end_tokens_(end_tokens) {}

  RuleId parse() {
    for (scanner_.skip_spaces(/*skips_lines=*/true); !scanner_.at_end(); scanner_.skip_spaces(/*skips_lines=*/true)) {
      definition();
    }
    for (const auto& [name, rule] : rules_) {
      if (!rule.body) scanner_.fail_at(rule.first_mention, "the rule " + printable(name) + " is not defined");
      builder_.define_rule(rule.id, rule.body);
    }
    const auto root = rules_.find("root");
    if (root == rules_.end()) throw GrammarError("the grammar has no rule named 'root'");
    return root->second.id;
  }

 private:
  using Piece = NetworkBuilder::Piece;
  static constexpr int kMaxDepth = 256;
  static constexpr int kMaxQuantifiers = 3;  // on one item

  struct NamedRule {
    RuleId id{};
    size_t first_mention = 0;
    Piece body;
  };

  NamedRule& named_rule() {
    const size_t position = scanner_.position();
    const auto [entry, is_new] = rules_.try_emplace(scanner_.name());
    if (is_new) entry->second = {.id = builder_.declare_rule(std::string(entry->first)), .first_mention = position};
    return entry->second;
  }

  void definition() {
    NamedRule& rule = named_rule();
    scanner_.skip_spaces(/*skips_lines=*/false);
    scanner_.expect("::=");
    rule.body = choice(0);  // the last definition counts, as in llama.cpp
    if (!scanner_.at_line_end()) scanner_.fail("expected the end of the rule");
  }

  // Outside parentheses, a line ends the rule unless a | continues it.
  Piece choice(int depth) {
    if (depth > kMaxDepth) scanner_.fail(concat("parentheses are nested more than ", kMaxDepth, " deep"));
    std::vector<std::vector<Piece>> sequences;
    do {
      scanner_.skip_spaces(/*skips_lines=*/true);
      std::vector<Piece>& sequence = sequences.emplace_back();
      while (Piece item = atom(depth)) sequence.push_back(quantified(std::move(item), /*skips_lines=*/depth > 0));
    } while (scanner_.skip_bar());
    return [this, sequences = std::move(sequences)](NodeId next) {
      std::vector<NodeId> options;
      for (const std::vector<Piece>& sequence : sequences) {
        NodeId first = next;
        for (auto item = sequence.rbegin(); item != sequence.rend(); ++item) first = (*item)(first);
        options.push_back(first);
      }
      return builder_.choice(options);
    };
  }

  // Empty if none starts here.
  Piece atom(int depth) {
    builder_.work().spend(20);
    if (scanner_.skip("\""))
      return [this, text = scanner_.literal()](NodeId next) { return builder_.spelled(text, next); };
    if (scanner_.skip("[")) return characters(scanner_.char_class());
    if (scanner_.skip(".")) return characters(CharSet::all());
    if (scanner_.at('<') || scanner_.at('!')) {
      return [this, mask = token_set()](NodeId next) { return builder_.one_token_of(mask, next); };
    }
    if (scanner_.at_name()) return [this, id = named_rule().id](NodeId next) { return builder_.call(id, next); };
    if (!scanner_.skip("(")) return {};
    Piece group = choice(depth + 1);
    scanner_.expect(")");
    return group;
  }

  Piece characters(CharSet set) {
    return [this, set = std::move(set)](NodeId next) { return one_character(builder_, set, Encoding::kUtf8, next); };
  }

  Piece quantified(Piece item, bool skips_lines) {
    for (int num_quantifiers = 0;; ++num_quantifiers) {
      scanner_.skip_spaces(skips_lines);
      std::pair<int, int> counts = {0, Pattern::kUnbounded};
      if (scanner_.skip("+")) {
        counts.first = 1;
      } else if (scanner_.skip("?")) {
        counts.second = 1;
      } else if (scanner_.skip("{")) {
        counts = counts_in_braces(skips_lines);
      } else if (!scanner_.skip("*")) {
        return item;
      }
      if (num_quantifiers == kMaxQuantifiers) scanner_.fail("too many quantifiers follow one item");
      item = [this, body = std::move(item), counts](NodeId next) {
        return builder_.repeat(body, counts.first, counts.second, next);
      };
    }
  }

  std::pair<int, int> counts_in_braces(bool skips_lines) {
    const size_t start = scanner_.position() - 1;
    scanner_.skip_spaces(skips_lines);
    const int min_count = scanner_.integer();
    int max_count = min_count;
    scanner_.skip_spaces(skips_lines);
    if (scanner_.skip(",")) {
      scanner_.skip_spaces(skips_lines);
      max_count = scanner_.at_digit() ? scanner_.integer() : Pattern::kUnbounded;
      scanner_.skip_spaces(skips_lines);
    }
    scanner_.expect("}");
    if (max_count != Pattern::kUnbounded && max_count < min_count)
      scanner_.fail_at(start, "the counts are out of order");
    return {min_count, max_count};
  }

  // <think>, <[7]> or <[7,10-12]>, and after ! all other tokens that do not end the reply.
  std::vector<uint32_t> token_set() {
    const size_t start = scanner_.position();
    std::vector<uint32_t> mask(tokens_.any_token().size());
    builder_.work().spend(mask.size());
    const bool is_negated = scanner_.skip("!");
    scanner_.expect("<");
    if (scanner_.skip("[")) {
      add_token_ranges(mask);
    } else {
      const TokenId token = tokens_.find(scanner_.token_spelling());
      if (token < 0) scanner_.fail_at(start, "the model has no such token");
      set_token(mask, token);
    }
    if (!is_negated) return mask;
    for (const TokenId token : end_tokens_) set_token(mask, token);
    for (size_t i = 0; i < mask.size(); ++i) mask[i] = tokens_.any_token()[i] & ~mask[i];
    return mask;
  }

  void add_token_ranges(std::vector<uint32_t>& mask) {
    do {
      const size_t start = scanner_.position();
      const TokenId first = scanner_.integer();
      const TokenId last = scanner_.skip("-") ? scanner_.integer() : first;
      if (last < first) scanner_.fail_at(start, "the range is out of order");
      if (last >= tokens_.num_tokens()) scanner_.fail_at(start, "the model has no such token");
      builder_.work().spend((last - first) / 16);
      for (TokenId token = first; token <= last; ++token) set_token(mask, token);
    } while (scanner_.skip(","));
    scanner_.expect("]>");
  }

  NetworkBuilder& builder_;
  GbnfScanner scanner_;
  const TokenTables& tokens_;
  std::span<const TokenId> end_tokens_;
  std::map<std::string_view, NamedRule> rules_;
};

}  // namespace

RuleId add_gbnf(NetworkBuilder& builder, std::string_view source, const TokenTables& tokens,
                std::span<const TokenId> end_tokens) {
  return GbnfParser(builder, source, tokens, end_tokens).parse();
}

}  // namespace outrider::engine::grammar
