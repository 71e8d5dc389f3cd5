// Text to token ids and back.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/metadata.h"
#include "engine/text/byte_range.h"
#include "engine/text/infill_tokens.h"
#include "kernels/dtype.h"

namespace outrider::engine {

struct EncodeOptions {
  bool add_special = false;   // BOS and EOS, where the model asks for them
  bool parse_special = true;  // the text of a control token becomes that token
  // Sorted, disjoint parts of the text. A control token's spelling that overlaps one stays text.
  std::span<const ByteRange> literal_ranges;
};

// Immutable, and safe to use from many threads. Token ids passed in are below vocab_size().
class Tokenizer {
 public:
  // From the tokenizer.* keys. Throws ModelError.
  explicit Tokenizer(const Metadata& metadata);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  ~Tokenizer();

  // Bytes that are not UTF-8 become the tokens of those bytes.
  [[nodiscard]] std::vector<TokenId> encode(std::string_view text, EncodeOptions options = {}) const;
  // The pieces joined, less the space that SentencePiece puts before a text. The result may be invalid UTF-8.
  [[nodiscard]] std::string decode(std::span<const TokenId> tokens) const;
  // The bytes that a token adds in the middle of a text; for a control token, its spelling.
  [[nodiscard]] std::string_view piece(TokenId token) const;

  [[nodiscard]] int vocab_size() const;
  [[nodiscard]] bool is_control(TokenId token) const;
  [[nodiscard]] std::optional<TokenId> bos() const;
  [[nodiscard]] std::optional<TokenId> eos() const;
  [[nodiscard]] bool adds_bos() const;
  // End of text, end of turn and their like.
  [[nodiscard]] const std::vector<TokenId>& end_tokens() const;
  [[nodiscard]] const InfillTokens& infill_tokens() const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace outrider::engine
