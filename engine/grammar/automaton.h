// Regular sets of texts. All that a schema says of one string or number is the intersection of some.
#pragma once

#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/grammar/char_set.h"
#include "engine/grammar/work_limit.h"

namespace outrider::engine::grammar {

// Deterministic, over characters. State 0 is the start. Whatever builds one throws Unenforceable if it gets too large.
struct Automaton {
  static constexpr int kNever = std::numeric_limits<int>::max();

  struct Move {
    CharRange range;
    int target = 0;
  };
  struct State {
    std::vector<Move> moves;  // sorted and disjoint
    bool accepts = false;
  };

  std::vector<State> states;

  [[nodiscard]] bool matches(std::string_view text) const;
  // For each state, the fewest characters that lead to acceptance, or kNever.
  [[nodiscard]] std::vector<int> distances() const;
  [[nodiscard]] bool is_empty() const { return distances()[0] == kNever; }
};

// What a state stands for, in the terms of whoever describes the automaton.
using StateKey = std::vector<int>;
using KeyedMoves = std::vector<std::pair<CharRange, StateKey>>;
// Builds the states that can be reached. `expand` lists one's disjoint moves, and returns whether it accepts.
[[nodiscard]] Automaton explore(StateKey start, const std::function<bool(const StateKey&, KeyedMoves&)>& expand,
                                WorkLimit& work);

[[nodiscard]] Automaton intersection(const Automaton& a, const Automaton& b, WorkLimit& work);
[[nodiscard]] Automaton complement(Automaton automaton);

[[nodiscard]] Automaton any_text();
[[nodiscard]] Automaton texts_of_at_least(int num_characters, WorkLimit& work);
[[nodiscard]] Automaton texts_among(const std::vector<std::string>& texts, WorkLimit& work);
// The markers are not empty.
[[nodiscard]] Automaton texts_without(const std::vector<std::string>& markers, WorkLimit& work);

}  // namespace outrider::engine::grammar
