// The host's half of sampling: what to ask of the backend for each token of one sequence.
#pragma once

#include <cstddef>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/request.h"

namespace outrider::engine {

class Sampler {
 public:
  // The request is valid. `banned_tokens` are banned besides those in its logit_bias.
  Sampler(const Request& request, std::span<const TokenId> banned_tokens);

  [[nodiscard]] int num_banned_tokens() const;
  [[nodiscard]] bool is_greedy() const { return settings_.temperature <= 0; }
  // For the token at this position, with no count of what the host has not seen.
  [[nodiscard]] kernels::SampleSettings settings(size_t position, int slot) const;

  // For the token that follows `tokens` (the prompt and what was generated), or, if `has_unseen_token`, the one after
  // that. The position asked for never goes back.
  [[nodiscard]] kernels::SampleRequest next(std::span<const TokenId> tokens, bool has_unseen_token, int slot);
  // For the log-probability of a prompt's token, from the row before it.
  [[nodiscard]] kernels::SampleRequest scoring(TokenId token, int slot) const;
  // Appends a request for each draft's row, as if the drafts before it had been accepted. The last of `requests` is
  // what `next` just gave for `tokens`. Drafts are all real tokens, or all kernels::draft_token.
  void add_verification(std::span<const TokenId> tokens, std::span<const TokenId> drafts,
                        std::vector<kernels::SampleRequest>& requests) const;
  // Before `count` of `tokens` are dropped. Draws go on as if they had stayed, and penalties see only the rest.
  void note_discard(std::span<const TokenId> tokens, int count);

 private:
  kernels::TokenAdjustment& adjustment(TokenId token);
  void uncount(TokenId token);
  void add_count(std::vector<kernels::TokenAdjustment>& copy, TokenId token, int count) const;
  void move_window(std::span<const TokenId> tokens, size_t position);

  kernels::SampleSettings settings_;
  size_t num_prompt_tokens_;
  size_t num_discarded_tokens_ = 0;
  size_t window_tokens_;  // 0 if no penalty is on
  // Kept up to date token by token, so that a step only copies them.
  std::vector<kernels::TokenAdjustment> adjustments_;
  std::unordered_map<TokenId, size_t> adjustment_index_;
  size_t window_begin_ = 0;
  size_t window_end_ = 0;
};

}  // namespace outrider::engine
