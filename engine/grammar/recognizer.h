// Runs a network as a deterministic automaton over bytes, whose states are made when they are first reached.
//
// A state is a set of items, as in Earley's parser. An item's context is the set of items at which its rule's callers
// go on. Equal sets have one id, so an ambiguous grammar shares its stacks, and a loop comes back to the same state.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/grammar/network.h"

namespace outrider::engine::grammar {

using StateId = int32_t;

class Recognizer {
 public:
  static constexpr StateId kDead = 0;  // from any other state, the text can go on or end

  explicit Recognizer(const Network& network);

  [[nodiscard]] StateId start() { return close({{.node = network_.start}}); }
  [[nodiscard]] StateId step(StateId state, uint8_t byte) {
    const StateId known = moves_[(static_cast<size_t>(state) << 8U) + byte];
    return known != kUnknown ? known : find_move(state, byte);
  }
  // For a byte of a control token.
  [[nodiscard]] StateId step_spelled(StateId state, uint8_t byte);
  // `after_bytes` is where the token's bytes lead. This adds what its id leads to.
  [[nodiscard]] StateId step_token(StateId state, TokenId token, StateId after_bytes);

  // A state that takes the same texts of up to `num_bytes`, and is shared by all counts that are far from their limit.
  [[nodiscard]] StateId without_far_counts(StateId state, size_t num_bytes);

  [[nodiscard]] bool is_complete(StateId state) const;
  // Those that may come next, whatever their bytes are.
  [[nodiscard]] std::vector<const std::vector<uint32_t>*> token_sets(StateId state) const;

  // Grows with the time spent on making states.
  [[nodiscard]] size_t num_steps() const { return num_steps_; }
  [[nodiscard]] size_t num_bytes() const;
  // Frees all other states, and gives these their new ids.
  void keep_only(std::span<StateId> states);

 private:
  static constexpr StateId kUnknown = -1;

  struct Item {
    NodeId node = 0;
    int32_t context = 0;
    uint32_t counter = 0;

    auto operator<=>(const Item&) const = default;
  };
  using Items = std::vector<Item>;
  struct ItemHash {
    size_t operator()(const Item& item) const;
    size_t operator()(const Items& items) const;
  };

  // Numbers sets in the order in which they are first seen. The empty one is 0.
  class ItemSets {
   public:
    ItemSets() { intern({}, 0); }
    int32_t intern(Items items, size_t max_items);
    [[nodiscard]] const Items& operator[](int32_t id) const { return *sets_[id]; }
    [[nodiscard]] size_t size() const { return sets_.size(); }
    [[nodiscard]] size_t num_bytes() const { return num_bytes_; }

   private:
    std::unordered_map<Items, int32_t, ItemHash> ids_;
    std::vector<const Items*> sets_;
    size_t num_bytes_ = 0;
  };

  // The making of one state.
  struct Closure {
    bool has_way_on = false;  // the items of this drain lead to some input
    Items pending;
    std::unordered_set<Item, ItemHash> seen;
    Items waiting;                                  // for input
    std::map<int, std::pair<NodeId, Items>> calls;  // by the rule's rank: its entry, and its context so far
  };

  StateId find_move(StateId state, uint8_t byte);
  StateId close(Items kernel);
  void drain(Closure& closure, bool follows_returns);
  void advance(const Item& item, Closure& closure);
  void advance_repetition(const Item& item, Closure& closure);
  void add_call(RuleId callee, const Item& continuation, Closure& closure);
  StateId add_state(Items items);

  const Network& network_;
  ItemSets states_;
  ItemSets contexts_;           // each refers only to earlier ones
  std::vector<StateId> moves_;  // [state][byte]
  size_t num_steps_ = 0;
  // A wildly ambiguous grammar loses the readings beyond this many. Those that are left still lead to a match.
  size_t max_readings_ = 50'000;
};

}  // namespace outrider::engine::grammar
