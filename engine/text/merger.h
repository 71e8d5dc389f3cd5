// Byte-pair encoding of one word: the best pair of neighbours is joined until no pair can be.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/text/vocabulary.h"

namespace outrider::engine {

// Pairs are ranked by the list of merges or, in a SentencePiece vocabulary with scores, by the score of their union.
class Merger {
 public:
  struct Symbol {
    TokenId token;  // kNoToken for a character outside the vocabulary
    int32_t previous, next;
    uint32_t begin, end;  // in the word; equal once the symbol is joined to the one before
  };
  struct Candidate {
    float rank;  // the lowest is joined first
    TokenId token;
    int32_t left;
    uint32_t end;  // of the pair when it was ranked, which shows whether it still stands
  };
  // Kept between words to save allocations.
  struct Workspace {
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
  };

  // Keeps a reference to the vocabulary. Throws ModelError.
  Merger(const Metadata& metadata, const Vocabulary& vocabulary, bool uses_scores);

  // Appends the tokens of a word shorter than 2 GiB, in O(n log n) time. None of them is a control token, but for the
  // unknown token.
  void encode(std::string_view word, Workspace& workspace, std::vector<TokenId>& tokens) const;
  // The token that is exactly these bytes and is no control token, or kNoToken.
  [[nodiscard]] TokenId find_ordinary(std::string_view bytes) const;

 private:
  struct Merge {
    float rank;
    TokenId token;
  };

  void read_merges(const std::vector<std::string>& merges);
  void start_symbols(std::string_view word, std::vector<Symbol>& symbols) const;
  [[nodiscard]] std::optional<Merge> find_merge(std::string_view word, const Symbol& left, const Symbol& right) const;
  void append_unknown(std::string_view character, std::vector<TokenId>& tokens) const;

  const Vocabulary& vocabulary_;
  std::optional<TokenId> unknown_;
  boost::unordered_flat_map<uint64_t, Merge> merges_;  // by left token << 32 | right token
  std::vector<float> scores_;
};

}  // namespace outrider::engine
