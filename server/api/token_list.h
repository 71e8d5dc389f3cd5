// The tokens of a reply, which may be a million, in a small part of the memory that their events take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "engine/request.h"

namespace outrider::server::api {

class TokenList {
 public:
  // All tokens of a list are alike in `is_scored`. Their text is not kept.
  void add(const engine::TokenEvent& event, bool is_scored) {
    ids_.push_back(event.token);
    if (!is_scored) return;
    scores_.push_back({event.logprob, static_cast<uint32_t>(top_.size())});
    top_.insert(top_.end(), event.top_logprobs.begin(), event.top_logprobs.end());
  }
  void clear() {
    ids_.clear();
    scores_.clear();
    top_.clear();
  }

  [[nodiscard]] size_t size() const { return ids_.size(); }
  [[nodiscard]] const std::deque<TokenId>& ids() const { return ids_; }
  // Only of scored tokens.
  [[nodiscard]] engine::TokenEvent event(size_t index) const {
    const auto end = index + 1 < size() ? top_.begin() + scores_.at(index + 1).first_top : top_.end();
    const Score& score = scores_.at(index);
    return {.token = ids_[index], .logprob = score.logprob, .top_logprobs = {top_.begin() + score.first_top, end}};
  }

 private:
  struct Score {
    float logprob = 0;
    uint32_t first_top = 0;
  };

  // A vector would need three times its size while it grows.
  std::deque<TokenId> ids_;
  std::deque<Score> scores_;
  std::deque<kernels::TokenLogprob> top_;
};

}  // namespace outrider::server::api
