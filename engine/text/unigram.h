// SentencePiece's Unigram model, as in XLM-R: each word is cut into the pieces whose scores have the highest sum.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/character_map.h"
#include "engine/text/vocabulary.h"

namespace outrider::engine {

class Unigram {
 public:
  // Keeps a reference to the vocabulary. Throws ModelError.
  Unigram(const Metadata& metadata, const Vocabulary& vocabulary, bool adds_space_prefix);

  // Appends the tokens. Neighbouring characters outside the vocabulary become one unknown token.
  void encode(std::string_view text, std::vector<TokenId>& tokens) const;

 private:
  // The best way to cut the bytes before some place in a word.
  struct Cut {
    double score = 0;
    TokenId last_token = kNoToken;  // kNoToken until there is a way
    uint32_t last_token_bytes = 0;
  };

  [[nodiscard]] std::string normalize(std::string_view text) const;
  void encode_word(std::string_view word, std::vector<Cut>& cuts, std::vector<TokenId>& tokens) const;

  const Vocabulary& vocabulary_;
  CharacterMap character_map_;
  std::vector<float> scores_;
  TokenId unknown_ = kNoToken;
  double unknown_score_ = 0;
  bool adds_space_prefix_;
  bool squeezes_spaces_;
  bool keeps_last_space_;
  std::array<size_t, 256> longest_piece_bytes_{};  // by first byte
};

}  // namespace outrider::engine
