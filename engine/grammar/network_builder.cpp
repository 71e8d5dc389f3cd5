#include "engine/grammar/network_builder.h"

#include <algorithm>

namespace outrider::engine::grammar {

NodeId NetworkBuilder::one_text_of(std::vector<std::string> texts, NodeId next) {
  // Texts share their common starts, so that a long list costs the matcher no more than a short one.
  struct Branch {
    size_t begin, end;  // of the texts
    size_t num_shared_bytes;
    NodeId node;
  };
  std::sort(texts.begin(), texts.end());
  texts.erase(std::unique(texts.begin(), texts.end()), texts.end());
  const NodeId root = open_choice();
  for (std::vector<Branch> pending = {{0, texts.size(), 0, root}}; !pending.empty();) {
    auto [begin, end, depth, node] = pending.back();
    pending.pop_back();
    if (end - begin == 1) {
      close_choice(node, {text(std::string_view(texts[begin]).substr(depth), next)});
      continue;
    }
    const bool may_end = begin < end && texts[begin].size() == depth;
    std::vector<Edge> edges;
    for (size_t first = begin + (may_end ? 1 : 0), last = first; first < end; first = last) {
      while (last < end && texts[last][depth] == texts[first][depth]) ++last;
      const auto byte = static_cast<uint8_t>(texts[first][depth]);
      edges.push_back({open_choice(), byte, byte});
      pending.push_back({first, last, depth + 1, edges.back().target});
    }
    close_choice(node, {may_end ? next : Network::kDeadEnd, bytes(edges)});
  }
  return root;
}

NodeId NetworkBuilder::one_token_of(std::vector<uint32_t> mask, NodeId next) {
  std::vector<std::vector<uint32_t>>& sets = network_.token_sets;
  work_.spend((1 + sets.size()) * (1 + mask.size() / 64));
  const auto index = static_cast<uint32_t>(std::find(sets.begin(), sets.end(), mask) - sets.begin());
  if (index == sets.size()) {
    grow(mask.size() * sizeof(uint32_t));
    sets.push_back(std::move(mask));
  }
  return add({.kind = Node::Kind::kTokens, .next = next, .operand = index});
}

NodeId NetworkBuilder::choice(const std::vector<NodeId>& options) {
  if (options.size() == 1) return options[0];
  const NodeId id = open_choice();
  close_choice(id, options);
  return id;
}

void NetworkBuilder::close_choice(NodeId id, const std::vector<NodeId>& options) {
  std::vector<Edge> edges;
  for (const NodeId option : options) {
    if (option != Network::kDeadEnd) edges.push_back({.target = option});
  }
  set_edges(id, edges);
}

NodeId NetworkBuilder::repeat(const Piece& body, int min_count, int max_count, NodeId next) {
  const bool is_unbounded = max_count == Pattern::kUnbounded;
  if (!is_unbounded && min_count > max_count) return Network::kDeadEnd;
  if (max_count == 0) return next;
  if (max_count == 1) return min_count == 1 ? body(next) : choice({next, body(next)});
  if (is_unbounded && min_count <= 1) {
    const NodeId loop = open_choice();
    const NodeId first = body(loop);
    close_choice(loop, {next, first});
    return min_count == 1 ? first : loop;
  }
  const RuleId called = rule(body);
  const auto index = static_cast<uint32_t>(network_.repetitions.size());
  grow(sizeof(Repetition));
  network_.repetitions.push_back({called, min_count, max_count});
  return add({.kind = Node::Kind::kRepeat, .next = next, .operand = index});
}

NodeId NetworkBuilder::call(RuleId rule, NodeId next) {
  return add({.kind = Node::Kind::kCall, .next = next, .operand = static_cast<uint32_t>(rule)});
}

NodeId NetworkBuilder::count_below(int limit, NodeId next) {
  return add({.kind = Node::Kind::kCount, .next = next, .operand = static_cast<uint32_t>(limit)});
}

NodeId NetworkBuilder::mark(uint32_t bits, NodeId next) {
  return add({.kind = Node::Kind::kMark, .next = next, .operand = bits});
}

NodeId NetworkBuilder::require(uint32_t bits, const std::vector<RuleId>& marked_rules, NodeId next) {
  std::vector<Edge> edges;
  for (const RuleId marked : marked_rules) edges.push_back({.target = network_.rule(marked).entry});
  return add({.kind = Node::Kind::kRequire, .next = next, .operand = bits}, edges);
}

RuleId NetworkBuilder::declare_rule(std::string name) {
  grow(sizeof(Rule) + name.size());
  network_.rules.push_back({.entry = open_choice(), .name = std::move(name)});
  return static_cast<RuleId>(network_.rules.size() - 1);
}

void NetworkBuilder::define_rule(RuleId rule, const Piece& body) {
  const NodeId first = body(Network::kReturn);
  close_choice(network_.rule(rule).entry, {first});
}

RuleId NetworkBuilder::rule(const Piece& body) {
  const RuleId id = declare_rule();
  define_rule(id, body);
  return id;
}

RuleId NetworkBuilder::shared_rule(const std::string& key, const Piece& body) {
  work_.spend(4 + key.size() / 8);
  if (const auto found = shared_rules_.find(key); found != shared_rules_.end()) return found->second;
  return shared_rules_.emplace(key, rule(body)).first->second;
}

Network NetworkBuilder::finish(RuleId root) && {
  expect_matches(root, "no reply can match the grammar");
  network_.start = call(root, Network::kAccept);
  analyse(network_);
  for (const auto& [expected, message] : expectations_) {
    if (!network_.nodes[network_.rule(expected).entry].is_live) throw GrammarError(message);
  }
  // So that the network holds no more than was counted.
  network_.nodes.shrink_to_fit();
  network_.edges.shrink_to_fit();
  network_.rules.shrink_to_fit();
  network_.repetitions.shrink_to_fit();
  return std::move(network_);
}

NodeId NetworkBuilder::add(Node node, const std::vector<Edge>& edges) {
  grow(sizeof(Node));
  network_.nodes.push_back(node);
  const auto id = static_cast<NodeId>(network_.nodes.size() - 1);
  set_edges(id, edges);
  return id;
}

void NetworkBuilder::set_edges(NodeId id, const std::vector<Edge>& edges) {
  grow(edges.size() * sizeof(Edge));
  network_.nodes[id].first_edge = static_cast<uint32_t>(network_.edges.size());
  network_.nodes[id].num_edges = static_cast<uint32_t>(edges.size());
  network_.edges.insert(network_.edges.end(), edges.begin(), edges.end());
}

NodeId NetworkBuilder::chain(Node::Kind kind, std::string_view content, NodeId next) {
  for (auto character = content.rbegin(); character != content.rend(); ++character) {
    const auto byte = static_cast<uint8_t>(*character);
    next = add({.kind = kind}, {{next, byte, byte}});
  }
  return next;
}

void NetworkBuilder::grow(size_t num_bytes) {
  constexpr size_t kMaxNetworkBytes = size_t{32} << 20U;
  num_bytes_ += num_bytes;
  if (num_bytes_ > kMaxNetworkBytes)
    throw GrammarError("the grammar or schema is too large: it compiles to over 32 MiB");
}

}  // namespace outrider::engine::grammar
