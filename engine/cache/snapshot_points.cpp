#include "engine/cache/snapshot_points.h"

#include <utility>

namespace outrider::engine {
namespace {

constexpr int kMaxGenerationPromptTokens = 32;
constexpr int kMaxPlainTailTokens = 8;
// Below this, the chat that first shares a system prompt may as well compute it again.
constexpr int kMinSystemPromptTokens = 256;

// Just past the first or last token of `tokens` that is one of `ends`; 0 if there is none.
int first_turn_end(std::span<const TokenId> tokens, std::span<const TokenId> ends) {
  const auto found = std::find_first_of(tokens.begin(), tokens.end(), ends.begin(), ends.end());
  return found == tokens.end() ? 0 : static_cast<int>(found - tokens.begin()) + 1;
}

int last_turn_end(std::span<const TokenId> tokens, std::span<const TokenId> ends) {
  return static_cast<int>(tokens.rend() - std::find_first_of(tokens.rbegin(), tokens.rend(), ends.begin(), ends.end()));
}

// The next prompt seldom has all of this one. Templates write the opening of a past reply otherwise than that of the
// one to come, plain text is tokenized anew where it is joined, and the same prompt must compute its last token again.
int point_before_end(std::span<const TokenId> prompt, const Tokenizer& tokenizer) {
  const int length = static_cast<int>(prompt.size());
  const int tail_begin = std::max(length - kMaxGenerationPromptTokens, 0);
  const std::span<const TokenId> tail = prompt.subspan(tail_begin, length - 1 - tail_begin);
  if (const int end = last_turn_end(tail, tokenizer.end_tokens()); end > 0) return tail_begin + end;
  // A control token that opens the prompt says nothing of its end.
  for (int position = std::max(length - kNegligibleTokens, 1); position < length; ++position) {
    if (tokenizer.is_control(prompt[position])) return position;
  }
  return length - std::clamp(length / 32, 1, kMaxPlainTailTokens);
}

}  // namespace

std::vector<int> likely_branch_points(std::span<const TokenId> prompt, const Tokenizer& tokenizer) {
  const int last = point_before_end(prompt, tokenizer);
  const int first = first_turn_end(prompt.first(last), tokenizer.end_tokens());
  std::vector<int> points;
  if (first >= kMinSystemPromptTokens) add_snapshot_point(points, 0, first);
  add_snapshot_point(points, 0, last);
  return points;
}

void add_snapshot_point(std::vector<int>& points, int start, int point) {
  std::vector<int> all = std::exchange(points, {});
  all.insert(std::ranges::upper_bound(all, point), point);
  for (const int next : all) {
    if (!is_near(points.empty() ? start : points.back(), next)) points.push_back(next);
  }
}

}  // namespace outrider::engine
