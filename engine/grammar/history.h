#pragma once

#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kernels/step.h"

namespace outrider::engine::grammar {

// A constraint's state after each of the last tokens, as far back as it can be asked to roll.
template <typename State>
class History {
 public:
  explicit History(State first) : states_{std::move(first)} {}

  [[nodiscard]] const State& current() const { return states_.back(); }
  [[nodiscard]] std::span<State> all() { return states_; }

  void push(State state) {
    if (states_.size() == kCapacity) states_.erase(states_.begin());
    states_.push_back(std::move(state));
  }

  void roll_back(int num_tokens) {
    if (num_tokens < 0 || num_tokens >= std::ssize(states_))
      throw std::logic_error("a constraint was rolled too far back");
    states_.erase(states_.end() - num_tokens, states_.end());
  }

 private:
  static constexpr size_t kCapacity = 2 * size_t{kernels::kMaxDrafts};  // with room for trying a token after the drafts

  std::vector<State> states_;
};

}  // namespace outrider::engine::grammar
