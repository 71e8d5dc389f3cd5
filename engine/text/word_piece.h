// BERT's tokenizer: text is cleaned and cut into words, and each word into the longest pieces that the vocabulary has.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/text/vocabulary.h"

namespace outrider::engine {

// The vocabulary is spelled as in GGUF: a piece that begins a word has a space before it, and no piece has "##".
class WordPiece {
 public:
  // Keeps a reference to the vocabulary. Throws ModelError.
  WordPiece(const Metadata& metadata, const Vocabulary& vocabulary);

  // Appends the tokens. Bytes that are not UTF-8 are dropped, as control characters are.
  void encode(std::string_view text, std::vector<TokenId>& tokens) const;

  // [CLS] and [SEP]. Files name them under several keys, or not at all.
  [[nodiscard]] TokenId opening_token() const { return opening_; }
  [[nodiscard]] TokenId closing_token() const { return closing_; }

 private:
  // Every word has a space before it.
  [[nodiscard]] std::string separate_words(std::string_view text) const;
  void append_folded(char32_t code, std::string& text) const;
  void encode_word(std::string_view word, std::vector<TokenId>& tokens) const;

  const Vocabulary& vocabulary_;
  bool lowers_case_;
  bool strips_accents_;
  bool isolates_ideographs_;
  TokenId unknown_;
  TokenId opening_;
  TokenId closing_;
  size_t longest_piece_bytes_ = 0;
};

}  // namespace outrider::engine
