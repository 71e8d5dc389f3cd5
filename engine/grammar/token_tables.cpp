#include "engine/grammar/token_tables.h"

#include <algorithm>
#include <map>
#include <utility>

#include "engine/text/utf8.h"

namespace outrider::engine::grammar {
namespace {

// The characters that end strings or make markers, which are quotes, \, <, > and controls, are in none.
std::vector<TokenSlice> empty_slices(size_t num_words) {
  constexpr std::pair<std::string_view, bool> kAdditions[] = {{"abcdefghijklmnopqrstuvwxyz", false},
                                                              {"ABCDEFGHIJKLMNOPQRSTUVWXYZ ", false},
                                                              {"0123456789", true},
                                                              {"!#$%&'()*+,-./:;=?@[]^_`{|}~", true}};
  std::vector<TokenSlice> slices;
  TokenSlice slice;
  slice.masks.fill(std::vector<uint32_t>(num_words));
  for (const auto& [characters, has_other_characters] : kAdditions) {
    for (const char character : characters) slice.ascii.set(character);
    slice.has_other_characters = has_other_characters;
    slices.push_back(slice);
  }
  return slices;
}

using TokenPieces = std::vector<std::pair<std::string_view, TokenId>>;

TokenTrie make_trie(TokenPieces pieces) {
  std::sort(pieces.begin(), pieces.end());
  TokenTrie trie;
  std::vector<size_t> path;
  const auto shorten_path = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie[path.back()].subtree_end = static_cast<uint32_t>(trie.size());
  };
  std::string_view previous;
  for (const auto& [piece, token] : pieces) {
    // The last byte is never shared, so that two tokens with one text each have a node.
    shorten_path(std::mismatch(piece.begin(), piece.end() - 1, previous.begin(), previous.end()).first - piece.begin());
    while (path.size() < piece.size()) {
      const auto depth = static_cast<uint32_t>(path.size());
      path.push_back(trie.size());
      trie.push_back({.byte = static_cast<uint8_t>(piece[depth]), .depth = depth, .subtree_end = 0, .token = -1});
    }
    trie.back().token = token;
    previous = piece;
  }
  shorten_path(0);
  trie.shrink_to_fit();
  return trie;
}

TokenId find_in_trie(const TokenTrie& trie, std::string_view text) {
  for (size_t i = 0; i < trie.size();) {
    const TrieNode& node = trie[i];
    const bool fits = node.depth < text.size() && node.byte == static_cast<uint8_t>(text[node.depth]);
    if (fits && node.depth + size_t{1} == text.size()) return node.token;
    i = fits ? i + 1 : node.subtree_end;
  }
  return -1;
}

}  // namespace

void add_tokens(std::span<uint32_t> mask, std::span<const uint32_t> more) {
  for (size_t i = 0; i < more.size(); ++i) mask[i] |= more[i];
}

TokenTables::TokenTables(const Tokenizer& tokenizer, int vocab_size)
    : tokenizer_(tokenizer),
      num_tokens_(std::min(tokenizer.vocab_size(), vocab_size)),
      any_token_((vocab_size + 31) / 32),
      slices_(empty_slices(any_token_.size())) {
  std::map<TokenTrie*, TokenPieces> pieces;
  for (TokenId token = 0; token < num_tokens_; ++token) {
    if (piece(token).empty()) continue;
    set_token(any_token_, token);
    max_piece_bytes_ = std::max(max_piece_bytes_, piece(token).size());
    pieces[&place(token)].emplace_back(piece(token), token);
  }
  for (auto& [trie, members] : pieces) *trie = make_trie(std::move(members));
  for (size_t i = 0; i < slices_.size(); ++i) {
    for (size_t length = 1; length <= TokenSlice::kMaxCharacters; ++length) {
      add_tokens(slices_[i].masks[length], slices_[i].masks[length - 1]);
      if (i > 0) add_tokens(slices_[i].masks[length], slices_[i - 1].masks[length]);
    }
  }
}

// Enters the token in the mask for its length, if it fits a slice, and returns the trie that it belongs to.
TokenTrie& TokenTables::place(TokenId token) {
  if (is_control(token)) return control_tokens_;
  auto slice = slices_.begin();
  int num_characters = 0;
  for (std::string_view rest = piece(token); !rest.empty();) {
    const Utf8Character character = first_character(rest);
    const char32_t code = character.code;
    while (slice != slices_.end() && !(code < 128 ? slice->ascii[code] : slice->has_other_characters)) ++slice;
    const bool is_whole = character.status == Utf8Character::Status::kValid;
    if (slice == slices_.end() || !is_whole || ++num_characters > TokenSlice::kMaxCharacters) return unsliced_tokens_;
    rest.remove_prefix(character.num_bytes);
  }
  set_token(slice->masks[num_characters], token);
  return slice->trie;
}

TokenId TokenTables::find(std::string_view text) const {
  TokenId token = find_in_trie(control_tokens_, text);
  if (token < 0) token = find_in_trie(unsliced_tokens_, text);
  for (const TokenSlice& slice : slices_) {
    if (token < 0) token = find_in_trie(slice.trie, text);
  }
  return token;
}

}  // namespace outrider::engine::grammar
