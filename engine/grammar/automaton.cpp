#include "engine/grammar/automaton.h"

#include <algorithm>
#include <map>

namespace outrider::engine::grammar {
namespace {

constexpr size_t kMaxAutomatonStates = 20'000;
constexpr size_t kMaxAutomatonSteps = 1'000'000;

// Node 0 is the empty text.
struct TextNode {
  std::map<char32_t, int> children;
  bool is_whole = false;
  int suffix = 0;  // the node of the longest proper suffix
};

std::vector<TextNode> trie_of(const std::vector<std::string>& texts, WorkLimit& work) {
  std::vector<TextNode> nodes(1);
  for (const std::string& text : texts) {
    work.spend(text.size());
    int node = 0;
    for (const char32_t character : to_characters(text)) {
      node = nodes[node].children.try_emplace(character, static_cast<int>(nodes.size())).first->second;
      if (node == std::ssize(nodes)) nodes.emplace_back();
      if (nodes.size() > kMaxAutomatonStates) throw Unenforceable("it is too complex");
    }
    nodes[node].is_whole = true;
  }
  return nodes;
}

// As Aho and Corasick do. Afterwards a node is whole also if it ends with one of the texts.
void link_suffixes(std::vector<TextNode>& nodes, WorkLimit& work) {
  std::vector<int> queue = {0};
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const auto& [character, child] : nodes[queue[i]].children) {
      for (int shorter = queue[i]; shorter != 0 && nodes[child].suffix == 0; work.spend(1)) {
        shorter = nodes[shorter].suffix;
        const auto found = nodes[shorter].children.find(character);
        if (found != nodes[shorter].children.end()) nodes[child].suffix = found->second;
      }
      nodes[child].is_whole = nodes[child].is_whole || nodes[nodes[child].suffix].is_whole;
      queue.push_back(child);
    }
  }
}

void add_moves(const CharSet& characters, const StateKey& target, KeyedMoves& moves) {
  for (const CharRange range : characters.ranges()) moves.emplace_back(range, target);
}

void sort_moves(Automaton::State& state) {
  std::sort(state.moves.begin(), state.moves.end(),
            [](const Automaton::Move& a, const Automaton::Move& b) { return a.range.first < b.range.first; });
}

}  // namespace

bool Automaton::matches(std::string_view text) const {
  int state = 0;
  for (const char32_t character : to_characters(text)) {
    const std::vector<Move>& moves = states[state].moves;
    const auto found =
        std::partition_point(moves.begin(), moves.end(), [&](const Move& move) { return move.range.last < character; });
    if (found == moves.end() || found->range.first > character) return false;
    state = found->target;
  }
  return states[state].accepts;
}

std::vector<int> Automaton::distances() const {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> result(states.size(), kNever);
  std::vector<int> queue;
  for (int state = 0; state < std::ssize(states); ++state) {
    for (const Move& move : states[state].moves) sources[move.target].push_back(state);
    if (!states[state].accepts) continue;
    result[state] = 0;
    queue.push_back(state);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int source : sources[queue[i]]) {
      if (result[source] != kNever) continue;
      result[source] = result[queue[i]] + 1;
      queue.push_back(source);
    }
  }
  return result;
}

Automaton explore(StateKey start, const std::function<bool(const StateKey&, KeyedMoves&)>& expand, WorkLimit& work) {
  constexpr size_t kStepsPerMove = 4;
  std::map<StateKey, int> ids;
  std::vector<const StateKey*> keys = {&ids.emplace(std::move(start), 0).first->first};
  Automaton automaton;
  size_t num_steps = 0;
  while (automaton.states.size() < keys.size()) {
    KeyedMoves moves;
    Automaton::State state{.accepts = expand(*keys[automaton.states.size()], moves)};
    for (auto& [range, key] : moves) {
      num_steps += kStepsPerMove + key.size();
      work.spend(kStepsPerMove + key.size());
      const auto [entry, is_new] = ids.try_emplace(std::move(key), static_cast<int>(keys.size()));
      if (is_new) keys.push_back(&entry->first);
      state.moves.push_back({range, entry->second});
    }
    if (keys.size() > kMaxAutomatonStates || num_steps > kMaxAutomatonSteps) throw Unenforceable("it is too complex");
    sort_moves(state);
    automaton.states.push_back(std::move(state));
  }
  return automaton;
}

Automaton intersection(const Automaton& a, const Automaton& b, WorkLimit& work) {
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    const Automaton::State& left = a.states[key[0]];
    const Automaton::State& right = b.states[key[1]];
    work.spend(left.moves.size() + right.moves.size());
    for (auto x = left.moves.begin(), y = right.moves.begin(); x != left.moves.end() && y != right.moves.end();) {
      const CharRange common = {std::max(x->range.first, y->range.first), std::min(x->range.last, y->range.last)};
      if (common.first <= common.last) moves.emplace_back(common, StateKey{x->target, y->target});
      ++(x->range.last < y->range.last ? x : y);
    }
    return left.accepts && right.accepts;
  };
  return explore({0, 0}, expand, work);
}

Automaton complement(Automaton automaton) {
  const int sink = static_cast<int>(automaton.states.size());
  automaton.states.emplace_back();
  for (Automaton::State& state : automaton.states) {
    std::vector<CharRange> covered;
    for (const Automaton::Move& move : state.moves) covered.push_back(move.range);
    const CharSet others = ~CharSet(std::move(covered));
    for (const CharRange range : others.ranges()) state.moves.push_back({range, sink});
    sort_moves(state);
    state.accepts = !state.accepts;
  }
  return automaton;
}

Automaton any_text() {
  Automaton::State state{.accepts = true};
  const CharSet characters = CharSet::all();
  for (const CharRange range : characters.ranges()) state.moves.push_back({range, 0});
  return {.states = {state}};
}

Automaton texts_of_at_least(int num_characters, WorkLimit& work) {
  const CharSet characters = CharSet::all();
  const auto expand = [&](const StateKey& num_missing, KeyedMoves& moves) {
    add_moves(characters, {std::max(num_missing[0] - 1, 0)}, moves);
    return num_missing[0] == 0;
  };
  return explore({num_characters}, expand, work);
}

Automaton texts_among(const std::vector<std::string>& texts, WorkLimit& work) {
  const std::vector<TextNode> nodes = trie_of(texts, work);
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    for (const auto& [character, child] : nodes[key[0]].children) {
      moves.emplace_back(CharRange{character, character}, StateKey{child});
    }
    return nodes[key[0]].is_whole;
  };
  return explore({0}, expand, work);
}

Automaton texts_without(const std::vector<std::string>& markers, WorkLimit& work) {
  std::vector<TextNode> nodes = trie_of(markers, work);
  link_suffixes(nodes, work);
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    std::map<char32_t, int> successors;  // the longest match comes first, and stays
    for (int node = key[0];; node = nodes[node].suffix) {
      work.spend(1 + nodes[node].children.size());
      successors.insert(nodes[node].children.begin(), nodes[node].children.end());
      if (node == 0) break;
    }
    std::u32string continuations;
    for (const auto& [character, next] : successors) {
      continuations += character;
      if (!nodes[next].is_whole) moves.emplace_back(CharRange{character, character}, StateKey{next});
    }
    add_moves(~CharSet::of(continuations), {0}, moves);
    return true;
  };
  return explore({0}, expand, work);
}

}  // namespace outrider::engine::grammar
