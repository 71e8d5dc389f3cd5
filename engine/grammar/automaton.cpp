#include "engine/grammar/automaton.h"

#include <algorithm>
#include <map>

namespace outrider::engine::grammar {
namespace {

constexpr size_t kMaxAutomatonStates = 20'000;
constexpr size_t kMaxAutomatonSteps = 1'000'000;

// Follows several texts at once. A key lists pairs: a text, and how many of its characters have been matched.
class TextMatches {
 public:
  explicit TextMatches(const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      start_.insert(start_.end(), {static_cast<int>(texts_.size()), 0});
      texts_.push_back(to_characters(text));
    }
  }

  [[nodiscard]] const StateKey& start() const { return start_; }

  [[nodiscard]] bool has_whole_text(const StateKey& key) const {
    for (size_t i = 0; i < key.size(); i += 2) {
      if (std::cmp_equal(texts_[key[i]].size(), key[i + 1])) return true;
    }
    return false;
  }

  [[nodiscard]] std::map<char32_t, StateKey> successors(const StateKey& key) const {
    std::map<char32_t, StateKey> result;
    for (size_t i = 0; i < key.size(); i += 2) {
      const std::u32string& text = texts_[key[i]];
      if (std::cmp_equal(text.size(), key[i + 1])) continue;
      StateKey& next = result[text[key[i + 1]]];
      next.insert(next.end(), {key[i], key[i + 1] + 1});
    }
    return result;
  }

 private:
  std::vector<std::u32string> texts_;
  StateKey start_;
};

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
  const TextMatches matches(texts);
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    for (auto& [character, next] : matches.successors(key))
      moves.emplace_back(CharRange{character, character}, std::move(next));
    return matches.has_whole_text(key);
  };
  return explore(matches.start(), expand, work);
}

Automaton texts_without(const std::vector<std::string>& markers, WorkLimit& work) {
  const TextMatches matches(markers);
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    std::u32string continuations;
    for (auto& [character, next] : matches.successors(key)) {
      continuations += character;
      if (matches.has_whole_text(next)) continue;
      next.insert(next.end(), matches.start().begin(), matches.start().end());  // a marker may begin anywhere
      moves.emplace_back(CharRange{character, character}, std::move(next));
    }
    add_moves(~CharSet::of(continuations), matches.start(), moves);
    return true;
  };
  return explore(matches.start(), expand, work);
}

}  // namespace outrider::engine::grammar
