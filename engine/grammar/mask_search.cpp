#include "engine/grammar/mask_search.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

namespace outrider::engine::grammar {
namespace {

class MaskSearch {
 public:
  MaskSearch(const TokenTables& tokens, Recognizer& recognizer, StateId state, std::span<uint32_t> mask)
      : tokens_(tokens),
        recognizer_(recognizer),
        state_(state),
        mask_(mask),
        first_step_(recognizer.num_steps()),
        path_(tokens.max_piece_bytes() + 1, state) {}

  size_t run() {
    std::fill(mask_.begin(), mask_.end(), 0);
    const auto step = [this](StateId from, uint8_t byte) { return recognizer_.step(from, byte); };
    walk(tokens_.control_tokens(), [this](StateId from, uint8_t byte) { return recognizer_.step_spelled(from, byte); });
    walk(tokens_.unsliced_tokens(), step);
    for (auto slice = tokens_.slices().rbegin(); slice != tokens_.slices().rend(); ++slice) {
      if (const std::optional<int> length = allowed_length(*slice)) {
        add_tokens(mask_, slice->masks[*length]);
        break;
      }
      walk(slice->trie, step);
    }
    for (const std::vector<uint32_t>* set : recognizer_.token_sets(state_)) add_tokens(mask_, *set);
    return num_visits_ + recognizer_.num_steps() - first_step_;
  }

 private:
  using States = std::vector<StateId>;  // sorted, so that kDead comes first
  struct ByteSpan {
    uint8_t first, last;
  };
  static constexpr size_t kMaxSteps = 4'000'000;

  [[nodiscard]] bool is_out_of_steps() const { return recognizer_.num_steps() - first_step_ > kMaxSteps; }

  // Once out of steps, it tries only the tokens of one byte, which can spell anything. As many steps later, one will
  // do.
  template <typename Step>
  void walk(const TokenTrie& trie, const Step& step) {
    const TrieNode* const nodes = trie.data();
    StateId* const path = path_.data();
    for (size_t i = 0, end = trie.size(); i < end; ++num_visits_) {
      const TrieNode node = nodes[i];
      const StateId next = step(path[node.depth], node.byte);
      if (next != Recognizer::kDead && node.token >= 0) set_token(mask_, node.token);
      path[node.depth + 1] = next;
      i = next == Recognizer::kDead || is_out_of_steps() ? node.subtree_end : i + 1;
      if (node.depth > 0) continue;
      has_byte_token_ = has_byte_token_ || (next != Recognizer::kDead && node.token >= 0);
      if (has_byte_token_ && recognizer_.num_steps() - first_step_ > 2 * kMaxSteps) return;
    }
  }

  // The number of characters up to which every text of the slice's alphabet is allowed, if no longer one is.
  std::optional<int> allowed_length(const TokenSlice& slice) {
    constexpr size_t kMaxFollowedStates = 16;
    States states = {state_};
    for (int length = 0; length < TokenSlice::kMaxCharacters; ++length) {
      if (states.size() > kMaxFollowedStates || is_out_of_steps()) return std::nullopt;
      States next = after_character(states, slice);
      if (next == states) break;
      if (next.front() == Recognizer::kDead) return next.size() == 1 ? std::optional(length) : std::nullopt;
      states = std::move(next);
    }
    return TokenSlice::kMaxCharacters;
  }

  // Stops early once it has both kDead and another.
  States after_character(const States& states, const TokenSlice& slice) {
    constexpr ByteSpan kLater = {0x80, 0xBF};
    static const std::vector<std::vector<ByteSpan>> kUtf8Forms = {{{0xC2, 0xDF}, kLater},
                                                                  {{0xE0, 0xE0}, {0xA0, 0xBF}, kLater},
                                                                  {{0xE1, 0xEC}, kLater, kLater},
                                                                  {{0xED, 0xED}, {0x80, 0x9F}, kLater},
                                                                  {{0xEE, 0xEF}, kLater, kLater},
                                                                  {{0xF0, 0xF0}, {0x90, 0xBF}, kLater, kLater},
                                                                  {{0xF1, 0xF3}, kLater, kLater, kLater},
                                                                  {{0xF4, 0xF4}, {0x80, 0x8F}, kLater, kLater}};
    States result;
    for (uint8_t byte = 0; byte < 0x80; ++byte) {
      if (slice.ascii[byte]) add_successors(states, {byte, byte}, result);
    }
    if (!slice.has_other_characters) return result;
    for (const std::vector<ByteSpan>& form : kUtf8Forms) {
      if (result.size() > 1 && result.front() == Recognizer::kDead) break;
      States inside = states;
      for (size_t i = 0; i + 1 < form.size(); ++i) add_successors(std::exchange(inside, {}), form[i], inside);
      add_successors(inside, form.back(), result);
    }
    return result;
  }

  void add_successors(const States& states, ByteSpan bytes, States& result) {
    for (const StateId state : states) {
      StateId previous = -1;
      for (int byte = bytes.first; byte <= bytes.last; ++byte, ++num_visits_) {
        const StateId next = recognizer_.step(state, static_cast<uint8_t>(byte));
        if (std::exchange(previous, next) == next) continue;
        const auto place = std::lower_bound(result.begin(), result.end(), next);
        if (place == result.end() || *place != next) result.insert(place, next);
      }
    }
  }

  const TokenTables& tokens_;
  Recognizer& recognizer_;
  StateId state_;
  std::span<uint32_t> mask_;
  size_t first_step_;
  size_t num_visits_ = 0;
  bool has_byte_token_ = false;
  std::vector<StateId> path_;  // the state before each byte of the token at hand
};

}  // namespace

size_t find_allowed_tokens(const TokenTables& tokens, Recognizer& recognizer, StateId state, std::span<uint32_t> mask) {
  return MaskSearch(tokens, recognizer, state, mask).run();
}

}  // namespace outrider::engine::grammar
