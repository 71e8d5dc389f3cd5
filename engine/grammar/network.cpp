#include "engine/grammar/network.h"

#include <algorithm>

#include "engine/formats/printable.h"
#include "engine/grammar/compiler.h"

namespace outrider::engine::grammar {
namespace {

// Finds the least solution of facts that each hold once enough of their premises do.
class Implications {
 public:
  explicit Implications(size_t num_facts) : num_missing_(num_facts, 1), last_use_(num_facts, -1) {}

  void set_num_needed(int fact, int num_premises) { num_missing_[fact] = num_premises; }
  void add_premise(int fact, int premise) {
    uses_.push_back({.fact = fact, .previous = last_use_[premise]});
    last_use_[premise] = static_cast<int>(uses_.size()) - 1;
  }

  // The facts that hold, each after the premises that it needed.
  std::vector<int> solve() {
    std::vector<int> proven;
    for (int fact = 0; fact < std::ssize(num_missing_); ++fact) {
      if (num_missing_[fact] == 0) proven.push_back(fact);
    }
    for (size_t i = 0; i < proven.size(); ++i) {
      for (int use = last_use_[proven[i]]; use >= 0; use = uses_[use].previous) {
        if (--num_missing_[uses_[use].fact] == 0) proven.push_back(uses_[use].fact);
      }
    }
    return proven;
  }

  // After `solve`.
  [[nodiscard]] bool holds(int fact) const { return num_missing_[fact] <= 0; }

 private:
  struct Use {
    int fact;
    int previous;  // use of the same premise, or -1
  };

  std::vector<int> num_missing_;
  std::vector<int> last_use_;
  std::vector<Use> uses_;
};

bool takes_input(const Node& node) {
  return node.kind == Node::Kind::kBytes || node.kind == Node::Kind::kSpelledBytes || node.kind == Node::Kind::kTokens;
}

bool follows_edges(const Node& node) {
  return node.kind == Node::Kind::kBytes || node.kind == Node::Kind::kSpelledBytes || node.kind == Node::Kind::kFork;
}

bool calls_rule(const Node& node) { return node.kind == Node::Kind::kCall || node.kind == Node::Kind::kRepeat; }

bool must_call(const Network& network, const Node& node) {
  return node.kind == Node::Kind::kCall || (calls_rule(node) && network.repetitions[node.operand].min_count > 0);
}

// That a node leads to the end of its rule.
Implications paths_to_end(const Network& network, bool may_take_input) {
  Implications facts(network.nodes.size());
  facts.set_num_needed(Network::kReturn, 0);
  facts.set_num_needed(Network::kAccept, 0);
  for (NodeId id = Network::kAccept + 1; id < std::ssize(network.nodes); ++id) {
    const Node& node = network.nodes[id];
    if (takes_input(node) && !may_take_input) continue;
    for (const Edge& edge : network.edges_of(node)) facts.add_premise(id, edge.target);
    if (follows_edges(node)) continue;
    facts.add_premise(id, node.next);
    const bool has_callee = must_call(network, node);
    if (has_callee) facts.add_premise(id, network.rule(network.callee(node)).entry);
    facts.set_num_needed(id, static_cast<int>(node.num_edges) + (has_callee ? 2 : 1));
  }
  return facts;
}

// For each rule, those that it can call before it takes a byte.
std::vector<std::vector<int>> leftmost_calls(const Network& network) {
  std::vector<std::vector<int>> callees(network.rules.size());
  std::vector<bool> is_seen(network.nodes.size());
  for (size_t rule = 0; rule < callees.size(); ++rule) {
    for (std::vector<NodeId> pending = {network.rules[rule].entry}; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      const Node& node = network.nodes[id];
      if (id <= Network::kAccept || is_seen[id] || takes_input(node)) continue;
      is_seen[id] = true;
      if (calls_rule(node)) callees[rule].push_back(static_cast<int>(network.callee(node)));
      if (follows_edges(node)) {
        for (const Edge& edge : network.edges_of(node)) pending.push_back(edge.target);
      } else if (!must_call(network, node) || network.rule(network.callee(node)).matches_empty) {
        pending.push_back(node.next);
      }
    }
  }
  return callees;
}

// A rule without a rank calls another without one, so following them ends in a cycle.
[[noreturn]] void refuse_left_recursion(const Network& network, const std::vector<std::vector<int>>& callees,
                                        const Implications& has_rank) {
  int rule = 0;
  while (has_rank.holds(rule)) ++rule;
  std::vector<int> num_visits(callees.size());
  while (++num_visits[rule] < (network.rules[rule].name.empty() ? 3 : 2)) {
    rule = *std::find_if(callees[rule].begin(), callees[rule].end(), [&](int other) { return !has_rank.holds(other); });
  }
  throw GrammarError("the grammar's rule " + printable(network.rules[rule].name) +
                     " is left-recursive: it can start with itself. Write it with * or +");
}

void rank_rules(Network& network) {
  const std::vector<std::vector<int>> callees = leftmost_calls(network);
  Implications has_rank(callees.size());
  for (int rule = 0; rule < std::ssize(callees); ++rule) {
    has_rank.set_num_needed(rule, static_cast<int>(callees[rule].size()));
    for (const int callee : callees[rule]) has_rank.add_premise(rule, callee);
  }
  const std::vector<int> order = has_rank.solve();
  if (order.size() < callees.size()) refuse_left_recursion(network, callees, has_rank);
  for (int rank = 0; rank < std::ssize(order); ++rank) network.rules[order[rank]].rank = rank;
}

void note_count_limits(Network& network) {
  std::vector<bool> is_seen(network.nodes.size());
  for (const Rule& rule : network.rules) {
    std::vector<NodeId> members;
    const auto reach = [&](NodeId id) {
      if (id <= Network::kAccept || is_seen[id]) return;
      is_seen[id] = true;
      members.push_back(id);
    };
    reach(rule.entry);
    uint32_t limit = UINT32_MAX;
    for (size_t next = 0; next < members.size();) {
      const Node& node = network.nodes[members[next++]];
      if (node.kind == Node::Kind::kCount) limit = std::min(limit, node.operand);
      if (node.kind == Node::Kind::kRepeat || node.kind == Node::Kind::kMark || node.kind == Node::Kind::kRequire)
        limit = 0;
      if (!follows_edges(node)) {
        reach(node.next);
      } else {
        for (const Edge& edge : network.edges_of(node)) reach(edge.target);
      }
    }
    for (const NodeId id : members) network.nodes[id].count_limit = limit == UINT32_MAX ? 0 : limit;
  }
}

}  // namespace

void analyse(Network& network) {
  note_count_limits(network);
  Implications is_live = paths_to_end(network, /*may_take_input=*/true);
  // A user's rule may go on for ever, as in llama.cpp, but it cannot get stuck.
  for (const Rule& rule : network.rules) {
    if (!rule.name.empty()) is_live.set_num_needed(rule.entry, 0);
  }
  for (const NodeId id : is_live.solve()) network.nodes[id].is_live = true;

  Implications matches_empty = paths_to_end(network, /*may_take_input=*/false);
  matches_empty.solve();
  for (Rule& rule : network.rules) rule.matches_empty = matches_empty.holds(rule.entry);
  rank_rules(network);
}

}  // namespace outrider::engine::grammar
