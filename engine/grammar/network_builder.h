#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/grammar/network.h"
#include "engine/grammar/work_limit.h"

namespace outrider::engine::grammar {

// Builds from the end backwards: each piece is given the node that follows it, and returns its own first node.
// Throws GrammarError once the network is too large.
class NetworkBuilder {
 public:
  using Piece = std::function<NodeId(NodeId next)>;

  [[nodiscard]] WorkLimit& work() { return work_; }

  [[nodiscard]] NodeId bytes(const std::vector<Edge>& edges) { return add({.kind = Node::Kind::kBytes}, edges); }
  // Ordinary tokens alone can write it.
  [[nodiscard]] NodeId text(std::string_view content, NodeId next) { return chain(Node::Kind::kBytes, content, next); }
  // Control tokens can write it too.
  [[nodiscard]] NodeId spelled(std::string_view content, NodeId next) {
    return chain(Node::Kind::kSpelledBytes, content, next);
  }
  [[nodiscard]] NodeId one_text_of(std::vector<std::string> texts, NodeId next);
  [[nodiscard]] NodeId one_token_of(std::vector<uint32_t> mask, NodeId next);
  [[nodiscard]] NodeId choice(const std::vector<NodeId>& options);
  [[nodiscard]] NodeId repeat(const Piece& body, int min_count, int max_count, NodeId next);
  [[nodiscard]] NodeId call(RuleId rule, NodeId next);

  // For loops: a choice whose options are given later.
  [[nodiscard]] NodeId open_choice() { return add({}); }
  void close_choice(NodeId id, const std::vector<NodeId>& options);

  // A rule that uses its counter for one of these must use it for nothing else, a repetition included.
  [[nodiscard]] NodeId count_below(int limit, NodeId next);
  [[nodiscard]] NodeId mark(uint32_t bits, NodeId next);
  [[nodiscard]] NodeId require(uint32_t bits, const std::vector<RuleId>& marked_rules, NodeId next);

  [[nodiscard]] RuleId declare_rule(std::string name = {});
  void define_rule(RuleId rule, const Piece& body);
  [[nodiscard]] RuleId rule(const Piece& body);
  // Made once for each key.
  [[nodiscard]] RuleId shared_rule(const std::string& key, const Piece& body);

  // Makes `finish` throw this message if no text matches the rule.
  void expect_matches(RuleId rule, std::string message) { expectations_.emplace_back(rule, std::move(message)); }
  [[nodiscard]] Network finish(RuleId root) &&;

  [[nodiscard]] size_t num_bytes() const { return num_bytes_; }

 private:
  NodeId add(Node node, const std::vector<Edge>& edges = {});
  void set_edges(NodeId id, const std::vector<Edge>& edges);
  NodeId chain(Node::Kind kind, std::string_view content, NodeId next);
  void grow(size_t num_bytes);

  Network network_;
  WorkLimit work_;
  size_t num_bytes_ = 0;
  std::map<std::string, RuleId> shared_rules_;
  std::vector<std::pair<RuleId, std::string>> expectations_;
};

}  // namespace outrider::engine::grammar
