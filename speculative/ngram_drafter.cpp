#include "speculative/ngram_drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace outrider::speculative {
namespace {

// The long n-gram finds the passage being copied even where its last few tokens have since occurred elsewhere.
constexpr std::array<int, 2> kNgramTokens{8, kMinMatchTokens};
constexpr size_t kEntriesPerToken = 4 * kNgramTokens.size();
constexpr size_t kMaxEntries = size_t{1} << 18U;

// How many of the last tokens, up to kMaxDrafts, also come just before `end`.
int match_length(std::span<const TokenId> tokens, int end) {
  const int limit = std::min(end, kernels::kMaxDrafts);
  int length = 0;
  while (length < limit && tokens[end - 1 - length] == tokens[tokens.size() - 1 - length]) ++length;
  return length;
}

}  // namespace

NgramIndex::NgramIndex(int context_tokens) : ends_(num_entries(context_tokens)) {}

size_t NgramIndex::num_entries(int context_tokens) {
  return std::min(std::bit_ceil(context_tokens * kEntriesPerToken), kMaxEntries);
}

void NgramIndex::clear() {
  std::ranges::fill(ends_, 0);
  next_end_ = 0;
}

int32_t& NgramIndex::entry(std::span<const TokenId> ngram) {
  uint64_t hash = ngram.size();
  for (const TokenId token : ngram) hash = kernels::mix_bits(hash + static_cast<uint32_t>(token));
  return ends_[hash & (ends_.size() - 1)];
}

std::vector<TokenId> NgramIndex::draft(std::span<const TokenId> tokens, int max_drafts) {
  const int num_tokens = static_cast<int>(tokens.size());
  if (num_tokens < next_end_) clear();
  // The n-grams at the very end stay out, or they would find themselves.
  for (; next_end_ < num_tokens; ++next_end_) {
    for (const int length : kNgramTokens) {
      if (length <= next_end_) entry(tokens.subspan(next_end_ - length, length)) = next_end_;
    }
  }
  for (const int length : kNgramTokens) {
    const int end = length < num_tokens ? entry(tokens.last(length)) : 0;
    const int num_matched = match_length(tokens, end);
    if (num_matched < length) continue;
    // A continuation that reaches the sequence's end goes round again.
    std::vector<TokenId> drafts(std::min(max_drafts, num_matched));
    for (int i = 0; i < std::ssize(drafts); ++i) drafts[i] = tokens[end + i % (num_tokens - end)];
    return drafts;
  }
  return {};
}

size_t NgramDrafter::host_bytes(const kernels::StepLimits& limits) {
  return limits.max_runs * NgramIndex::num_entries(limits.max_context_tokens) * sizeof(int32_t);
}

NgramDrafter::NgramDrafter(engine::DrafterInfo info, const kernels::StepLimits& limits, engine::Ledger& ledger)
    : info_(std::move(info)),
      slots_(limits.max_runs, Slot{NgramIndex(limits.max_context_tokens)}),
      charge_(ledger, "host", engine::Purpose::kDrafts, host_bytes(limits)) {}

std::vector<std::vector<TokenId>> NgramDrafter::propose(std::span<const engine::DraftRequest> requests) {
  std::vector<std::vector<TokenId>> drafts;
  for (const engine::DraftRequest& request : requests) {
    Slot& slot = slots_.at(request.slot);
    if (std::exchange(slot.sequence_id, request.sequence_id) != request.sequence_id) slot.index.clear();
    drafts.push_back(slot.index.draft(request.tokens, request.num_drafts));
  }
  return drafts;
}

}  // namespace outrider::speculative
