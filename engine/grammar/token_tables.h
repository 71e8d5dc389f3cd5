// A vocabulary, arranged so that a mask need not try every token.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/text/tokenizer.h"

namespace outrider::engine::grammar {

inline void set_token(std::span<uint32_t> mask, TokenId token) { mask[token / 32] |= 1U << (token % 32); }
inline void clear_token(std::span<uint32_t> mask, TokenId token) { mask[token / 32] &= ~(1U << (token % 32)); }
inline bool has_token(std::span<const uint32_t> mask, TokenId token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}
void add_tokens(std::span<uint32_t> mask, std::span<const uint32_t> more);

// A trie is a list of these in depth-first order, so that a walk reads memory forwards.
struct TrieNode {
  uint32_t byte : 8;
  uint32_t depth : 24;  // the number of bytes before this one
  uint32_t subtree_end;
  TokenId token;  // that ends here, or -1
};
using TokenTrie = std::vector<TrieNode>;

// The tokens that are a few whole characters of an alphabet. Inside a string or free text, a grammar takes any such
// characters, and then these tokens, nearly the whole vocabulary, are allowed at one stroke.
struct TokenSlice {
  static constexpr int kMaxCharacters = 24;

  std::bitset<128> ascii;
  bool has_other_characters = false;  // all beyond ASCII
  TokenTrie trie;                     // without the tokens of narrower slices
  // Mask n holds the tokens of at most n characters, with those of narrower slices.
  std::array<std::vector<uint32_t>, kMaxCharacters + 1> masks;
};

// Immutable, and safe to use from many threads.
class TokenTables {
 public:
  TokenTables(const Tokenizer& tokenizer, int vocab_size);

  // Ids from here on have no text.
  [[nodiscard]] int num_tokens() const { return num_tokens_; }
  // Empty for a token that only pads the vocabulary.
  [[nodiscard]] std::string_view piece(TokenId token) const {
    return token >= 0 && token < num_tokens_ ? tokenizer_.piece(token) : std::string_view();
  }
  [[nodiscard]] bool is_control(TokenId token) const { return tokenizer_.is_control(token); }
  [[nodiscard]] size_t max_piece_bytes() const { return max_piece_bytes_; }
  // The mask of all tokens that have text.
  [[nodiscard]] const std::vector<uint32_t>& any_token() const { return any_token_; }
  // The token with exactly this text, a control token before others; or -1.
  [[nodiscard]] TokenId find(std::string_view text) const;

  // Each token with text is in one of these. Every slice's alphabet holds the one before.
  [[nodiscard]] const std::vector<TokenSlice>& slices() const { return slices_; }
  [[nodiscard]] const TokenTrie& unsliced_tokens() const { return unsliced_tokens_; }
  [[nodiscard]] const TokenTrie& control_tokens() const { return control_tokens_; }

 private:
  TokenTrie& place(TokenId token);

  const Tokenizer& tokenizer_;
  int num_tokens_;
  size_t max_piece_bytes_ = 0;
  std::vector<uint32_t> any_token_;
  std::vector<TokenSlice> slices_;
  TokenTrie unsliced_tokens_;
  TokenTrie control_tokens_;
};

}  // namespace outrider::engine::grammar
