#include "engine/grammar/reasoning_budget.h"

#include <algorithm>
#include <utility>

#include "engine/grammar/history.h"
#include "engine/text/utf8.h"

namespace outrider::engine::grammar {
namespace {

constexpr size_t kMaxCharacterBytes = 4;

struct CompiledBudget {
  ReasoningBudget budget;
  std::shared_ptr<const ConstraintSource> pattern;
  std::shared_ptr<const TokenTables> tokens;
  size_t num_tail_bytes = kMaxCharacterBytes;  // enough to find a marker that began in earlier tokens
};

// Where the first match that ends after `num_old_bytes` ends, or npos.
size_t new_marker_end(std::string_view text, size_t num_old_bytes, std::string_view marker) {
  if (marker.empty()) return std::string_view::npos;
  const size_t start = text.find(marker, num_old_bytes - std::min(num_old_bytes, marker.size() - 1));
  return start == std::string_view::npos ? start : start + marker.size();
}

class BudgetConstraint final : public TokenConstraint {
 public:
  explicit BudgetConstraint(std::shared_ptr<const CompiledBudget> compiled)
      : compiled_(std::move(compiled)),
        budget_(compiled_->budget),
        pattern_(compiled_->pattern ? compiled_->pattern->start() : nullptr),
        history_({.phase = budget_.opening.empty() ? Phase::kReasoning : Phase::kBefore}) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    const std::vector<TokenId> forced = forced_tokens();
    if (forced.empty()) return pattern_ && pattern_->fill_mask(mask);
    std::fill(mask.begin(), mask.end(), 0);
    for (const TokenId token : forced) set_token(mask, token);
    return true;
  }

  bool accept(TokenId token) override {
    const std::vector<TokenId> forced = forced_tokens();
    if (!forced.empty() && std::find(forced.begin(), forced.end(), token) == forced.end()) return false;
    if (pattern_ && !pattern_->accept(token)) return false;
    history_.push(after(compiled_->tokens->piece(token), /*is_forced=*/!forced.empty()));
    return true;
  }

  void roll_back(int num_tokens) override {
    history_.roll_back(num_tokens);
    if (pattern_) pattern_->roll_back(num_tokens);
  }

 private:
  enum class Phase : uint8_t { kBefore, kReasoning, kOver };

  struct Progress {
    Phase phase = Phase::kBefore;
    int num_tokens = 0;  // of reasoning
    std::string tail;    // of the phase's text
  };

  [[nodiscard]] Progress after(std::string_view piece, bool is_forced) const {
    constexpr size_t kNone = std::string_view::npos;
    Progress next = history_.current();
    if (next.phase == Phase::kOver) return next;
    size_t num_old_bytes = next.tail.size();
    next.tail += piece;
    if (next.phase == Phase::kReasoning) {
      ++next.num_tokens;
    } else if (const size_t end = new_marker_end(next.tail, num_old_bytes, budget_.opening); end != kNone) {
      next = {.phase = Phase::kReasoning, .tail = next.tail.substr(end)};
      num_old_bytes = 0;
    }
    const auto is_written = [&](const std::string& end) {
      return new_marker_end(next.tail, num_old_bytes, end) != kNone;
    };
    // A forced closing is written in full, though it may hold another end.
    if (is_written(budget_.closing) ||
        (!is_forced && std::any_of(budget_.other_ends.begin(), budget_.other_ends.end(), is_written))) {
      return {.phase = Phase::kOver};
    }
    next.tail.erase(0, next.tail.size() - std::min(next.tail.size(), compiled_->num_tail_bytes));
    return next;
  }

  // Empty if the budget forces nothing here.
  std::vector<TokenId> forced_tokens() {
    const Progress& now = history_.current();
    if (now.phase != Phase::kReasoning || now.num_tokens < budget_.max_tokens) return {};
    // The closing goes on from as much of it as has been written, by the model or by force.
    const std::string_view closing = budget_.closing;
    size_t num_written = closing.size() - 1;
    while (!now.tail.ends_with(closing.substr(0, num_written))) --num_written;
    if (num_written == 0 && !now.tail.empty() &&
        last_character(now.tail).status == Utf8Character::Status::kUnfinished) {
      return character_continuations(now.tail);
    }
    for (size_t size = std::min(closing.size() - num_written, compiled_->tokens->max_piece_bytes()); size > 0; --size) {
      const TokenId token = compiled_->tokens->find(closing.substr(num_written, size));
      if (pattern_allows(token)) return {token};
    }
    return {};
  }

  std::vector<TokenId> character_continuations(const std::string& tail) {
    std::vector<TokenId> tokens;
    for (int byte = 0x80; byte < 0xC0; ++byte) {
      const std::string piece(1, static_cast<char>(byte));
      if (last_character(tail + piece).status == Utf8Character::Status::kInvalid) continue;
      if (const TokenId token = compiled_->tokens->find(piece); pattern_allows(token)) tokens.push_back(token);
    }
    return tokens;
  }

  bool pattern_allows(TokenId token) {
    if (token < 0 || (pattern_ && !pattern_->accept(token))) return false;
    if (pattern_) pattern_->roll_back(1);
    return true;
  }

  std::shared_ptr<const CompiledBudget> compiled_;
  const ReasoningBudget& budget_;
  std::unique_ptr<TokenConstraint> pattern_;
  History<Progress> history_;
};

class BudgetSource final : public ConstraintSource {
 public:
  explicit BudgetSource(CompiledBudget compiled) : compiled_(std::make_shared<CompiledBudget>(std::move(compiled))) {}

  [[nodiscard]] std::unique_ptr<TokenConstraint> start() const override {
    return std::make_unique<BudgetConstraint>(compiled_);
  }

 private:
  std::shared_ptr<const CompiledBudget> compiled_;
};

}  // namespace

std::shared_ptr<const ConstraintSource> limit_reasoning(ReasoningBudget budget,
                                                        std::shared_ptr<const ConstraintSource> pattern,
                                                        std::shared_ptr<const TokenTables> tokens) {
  constexpr size_t kMaxMarkerBytes = 4096;
  size_t num_tail_bytes = std::max({kMaxCharacterBytes, budget.opening.size(), budget.closing.size()});
  for (const std::string& end : budget.other_ends) num_tail_bytes = std::max(num_tail_bytes, end.size());
  if (budget.closing.empty()) throw GrammarError("a reasoning budget needs a text that ends reasoning");
  if (num_tail_bytes > kMaxMarkerBytes) throw GrammarError("the text that ends reasoning is longer than 4096 bytes");
  return std::make_shared<BudgetSource>(
      CompiledBudget{std::move(budget), std::move(pattern), std::move(tokens), num_tail_bytes});
}

}  // namespace outrider::engine::grammar
