// SentencePiece's normaliser: a compiled table of replacements, usually NFKC and a few more.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/metadata.h"

namespace outrider::engine {

class CharacterMap {
 public:
  // A model without a table changes nothing. Throws ModelError.
  explicit CharacterMap(const Metadata& metadata);

  // `text` is valid UTF-8. It goes grapheme by grapheme, as Hugging Face's tokenizers do.
  [[nodiscard]] std::string apply(std::string_view text) const;

 private:
  // That of the shortest start of `bytes` that has one.
  [[nodiscard]] std::optional<std::string_view> find_replacement(std::string_view bytes) const;

  std::vector<uint32_t> units_;  // a double-array trie in the layout of Darts-clone
  std::string replacements_;     // each ends with a zero byte
};

}  // namespace outrider::engine
