// Finds control and user-defined tokens, which are cut out of a text before anything else is done to it.
#pragma once

#include <bitset>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/text/tokenizer.h"
#include "engine/text/vocabulary.h"

namespace outrider::engine {

class AddedTokens {
 public:
  struct Match {
    TokenId token = kNoToken;
    ByteRange range;  // with any whitespace that the token swallows
  };

  // Throws ModelError.
  AddedTokens(const Metadata& metadata, const Vocabulary& vocabulary);

  // The first match from `position` on, and of those that start together, the longest.
  [[nodiscard]] std::optional<Match> find(std::string_view text, size_t position, const EncodeOptions& options) const;

 private:
  struct Node {
    TokenId token = kNoToken;
    bool is_control = false;
    bool is_framing = false;  // of calls, reasoning or turns; in a literal range it stays text, whatever its type
    bool strips_left = false;
    bool strips_right = false;
  };

  Node& insert(std::string_view spelling);
  [[nodiscard]] std::pair<const Node*, size_t> longest_at(std::string_view text, size_t begin,
                                                          const EncodeOptions& options) const;

  // A trie of the spellings. An edge's key is its parent's index * 256 + its byte.
  std::vector<Node> nodes_{1};
  boost::unordered_flat_map<uint64_t, uint32_t> edges_;
  std::bitset<256> first_bytes_;
};

}  // namespace outrider::engine
