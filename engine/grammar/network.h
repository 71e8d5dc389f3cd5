// What every pattern compiles to: rules that are graphs over bytes and can call each other.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/dtype.h"

namespace outrider::engine::grammar {

using NodeId = int32_t;
enum class RuleId : int32_t {};

struct Edge {
  NodeId target = 0;
  uint8_t first_byte = 0;
  uint8_t last_byte = 0;
};

// Each call of a rule has one counter, which starts at 0. It spares the graph a copy for each count.
struct Node {
  enum class Kind : uint8_t {
    kBytes,         // takes a byte along an edge
    kSpelledBytes,  // the same, and the byte may be part of a control token's spelling
    kTokens,        // takes a whole token of the set `operand`
    kFork,          // goes along every edge
    kCall,          // of the rule `operand`
    kRepeat,        // counts calls, as the repetition `operand` says
    kCount,         // adds 1 to a counter that is below `operand`
    kMark,          // sets the counter's bits `operand`, which must be clear
    kRequire,  // passes if the bits `operand` are set; its edges are to the entries of the rules that they stand for
    kReturn,
    kAccept,
  };

  Kind kind = Kind::kFork;
  bool is_live = false;  // some text leads from here to the end of the rule
  NodeId next = 0;       // for the kinds that do not follow edges
  uint32_t operand = 0;
  uint32_t first_edge = 0;
  uint32_t num_edges = 0;
  uint32_t count_limit = 0;  // where its rule uses the counter for kCount alone, the lowest limit; otherwise 0
};

struct Rule {
  NodeId entry = 0;
  int rank = 0;  // above that of every rule that it can call before it takes a byte
  bool matches_empty = false;
  std::string name;  // if a user gave it one
};

struct Repetition {
  RuleId body{};
  int min_count = 0;
  int max_count = 0;  // or Pattern::kUnbounded
};

struct Network {
  static constexpr NodeId kDeadEnd = 0;
  static constexpr NodeId kReturn = 1;  // ends every rule; no other node belongs to two
  static constexpr NodeId kAccept = 2;

  std::vector<Node> nodes = {{}, {.kind = Node::Kind::kReturn}, {.kind = Node::Kind::kAccept}};
  std::vector<Edge> edges;
  std::vector<Rule> rules;
  std::vector<Repetition> repetitions;
  std::vector<std::vector<uint32_t>> token_sets;  // masks
  NodeId start = kDeadEnd;

  [[nodiscard]] const Rule& rule(RuleId id) const { return rules[static_cast<size_t>(id)]; }
  [[nodiscard]] Rule& rule(RuleId id) { return rules[static_cast<size_t>(id)]; }
  [[nodiscard]] std::span<const Edge> edges_of(const Node& node) const {
    return std::span(edges).subspan(node.first_edge, node.num_edges);
  }
  // For kCall and kRepeat.
  [[nodiscard]] RuleId callee(const Node& node) const {
    return node.kind == Node::Kind::kCall ? static_cast<RuleId>(node.operand) : repetitions[node.operand].body;
  }
};

// Fills in is_live, count_limit, matches_empty and rank. Throws GrammarError for left recursion.
void analyse(Network& network);

}  // namespace outrider::engine::grammar
