// Where recurrent state is worth saving. A point inside a prompt ends a chunk there, which may cost a step.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "engine/text/tokenizer.h"

namespace outrider::engine {

// Computing this many tokens again costs about as much as a step of their own.
inline constexpr int kNegligibleTokens = 16;

// Whether state at `earlier` serves nearly as well as at `later`: it loses few tokens, and at most 4% of them.
constexpr bool is_near(int earlier, int later) { return later - earlier <= std::min(kNegligibleTokens, later / 25); }

inline int count_common_tokens(std::span<const TokenId> first, std::span<const TokenId> second) {
  return static_cast<int>(std::ranges::mismatch(first, second).in1 - first.begin());
}

// The points inside a prompt, rising, that later prompts are likely to share it up to.
std::vector<int> likely_branch_points(std::span<const TokenId> prompt, const Tokenizer& tokenizer);

// Keeps `points` rising, past `start`, and with none near `start` or the point before it.
void add_snapshot_point(std::vector<int>& points, int start, int point);

}  // namespace outrider::engine
