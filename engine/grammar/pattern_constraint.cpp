#include "engine/grammar/pattern_constraint.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "engine/grammar/history.h"
#include "engine/grammar/mask_search.h"
#include "engine/grammar/recognizer.h"

namespace outrider::engine::grammar {
namespace {

struct CompiledPattern {
  std::shared_ptr<const Network> network;
  std::shared_ptr<const TokenTables> tokens;
  std::vector<TokenId> end_tokens;
};

// Each sequence makes its own states and masks, so the engine's thread takes no lock.
class PatternConstraint final : public TokenConstraint {
 public:
  explicit PatternConstraint(CompiledPattern pattern)
      : pattern_(std::move(pattern)), recognizer_(*pattern_.network), history_(recognizer_.start()) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (!write_mask(mask)) {
      for (const TokenId token : pattern_.end_tokens) set_token(mask, token);
    }
    return true;
  }

  bool accept(TokenId token) override {
    const std::vector<TokenId>& ends = pattern_.end_tokens;
    const bool is_end = std::find(ends.begin(), ends.end(), token) != ends.end();
    if (is_end && !may_end_with(token) && !is_stuck()) return false;
    const StateId next = is_end ? history_.current() : after(token);
    if (next == Recognizer::kDead) return false;
    history_.push(next);
    limit_memory();
    return true;
  }

  void roll_back(int num_tokens) override { history_.roll_back(num_tokens); }

 private:
  static constexpr size_t kMinBytesToClean = size_t{8} << 20U;
  static constexpr size_t kMaxKeptMasks = 64;
  static constexpr size_t kMinStepsToKeepMask = 5'000;

  StateId after(TokenId token) {
    const TokenTables& tokens = *pattern_.tokens;
    if (token < 0 || token >= tokens.num_tokens()) return Recognizer::kDead;
    const std::string_view piece = tokens.piece(token);
    const bool is_control = tokens.is_control(token);
    StateId state = piece.empty() ? Recognizer::kDead : history_.current();
    for (const char character : piece) {
      const auto byte = static_cast<uint8_t>(character);
      state = is_control ? recognizer_.step_spelled(state, byte) : recognizer_.step(state, byte);
    }
    return recognizer_.step_token(history_.current(), token, state);
  }

  bool may_end_with(TokenId token) {
    return recognizer_.is_complete(history_.current()) || recognizer_.is_complete(after(token));
  }

  // The vocabulary lacks what must come next, so that all the reply can do is end.
  bool is_stuck() {
    std::vector<uint32_t> mask(pattern_.tokens->any_token().size());
    return !write_mask(mask);
  }

  // False if it is empty.
  bool write_mask(std::span<uint32_t> mask) {
    const StateId state = recognizer_.without_far_counts(history_.current(), pattern_.tokens->max_piece_bytes());
    if (const auto kept = masks_.find(state); kept != masks_.end()) {
      std::copy(kept->second.begin(), kept->second.end(), mask.begin());
    } else {
      search(state, mask);
    }
    return std::any_of(mask.begin(), mask.end(), [](uint32_t word) { return word != 0; });
  }

  void search(StateId state, std::span<uint32_t> mask) {
    const size_t num_steps = find_allowed_tokens(*pattern_.tokens, recognizer_, state, mask);
    for (const TokenId token : pattern_.end_tokens) (may_end_with(token) ? set_token : clear_token)(mask, token);
    if (num_steps < kMinStepsToKeepMask) return;
    if (masks_.size() == kMaxKeptMasks) masks_.clear();
    masks_[state].assign(mask.begin(), mask.end());
  }

  void limit_memory() {
    if (recognizer_.num_bytes() < bytes_to_clean_) return;
    recognizer_.keep_only(history_.all());
    masks_.clear();
    bytes_to_clean_ = kMinBytesToClean + 2 * recognizer_.num_bytes();
  }

  CompiledPattern pattern_;
  Recognizer recognizer_;
  History<StateId> history_;
  std::unordered_map<StateId, std::vector<uint32_t>> masks_;
  size_t bytes_to_clean_ = kMinBytesToClean;
};

class PatternSource final : public ConstraintSource {
 public:
  explicit PatternSource(CompiledPattern pattern) : pattern_(std::move(pattern)) {}

  [[nodiscard]] std::unique_ptr<TokenConstraint> start() const override {
    return std::make_unique<PatternConstraint>(pattern_);
  }

 private:
  CompiledPattern pattern_;
};

}  // namespace

std::shared_ptr<const ConstraintSource> constrain_to(std::shared_ptr<const Network> network,
                                                     std::shared_ptr<const TokenTables> tokens,
                                                     std::vector<TokenId> end_tokens) {
  return std::make_shared<PatternSource>(CompiledPattern{std::move(network), std::move(tokens), std::move(end_tokens)});
}

}  // namespace outrider::engine::grammar
