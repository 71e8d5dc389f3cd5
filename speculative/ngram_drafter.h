// Prompt lookup: where a sequence's last tokens have occurred before, what followed them is the draft.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/drafter.h"
#include "engine/memory/ledger.h"

namespace outrider::speculative {

// A shorter match says too little about the next token to be worth a row.
inline constexpr int kMinMatchTokens = 3;

// Where each n-gram of one sequence last ended. Its size is fixed: a collision loses a match, but never invents one.
class NgramIndex {
 public:
  explicit NgramIndex(int context_tokens);

  [[nodiscard]] static size_t num_entries(int context_tokens);
  void clear();
  // `tokens` extend those of the last call, and only the new ones cost time. The draft is no longer than the match.
  [[nodiscard]] std::vector<TokenId> draft(std::span<const TokenId> tokens, int max_drafts);

 private:
  int32_t& entry(std::span<const TokenId> ngram);

  std::vector<int32_t> ends_;  // by hash; 0 for none
  int next_end_ = 0;           // n-grams that end before this are entered
};

class NgramDrafter final : public engine::Drafter {
 public:
  // The ledger must outlive it.
  NgramDrafter(engine::DrafterInfo info, const kernels::StepLimits& limits, engine::Ledger& ledger);

  [[nodiscard]] static size_t host_bytes(const kernels::StepLimits& limits);
  [[nodiscard]] const engine::DrafterInfo& info() const override { return info_; }
  std::vector<std::vector<TokenId>> propose(std::span<const engine::DraftRequest> requests) override;

 private:
  struct Slot {
    NgramIndex index;
    std::optional<uint64_t> sequence_id;
  };

  engine::DrafterInfo info_;
  std::vector<Slot> slots_;
  engine::Charge charge_;
};

}  // namespace outrider::speculative
