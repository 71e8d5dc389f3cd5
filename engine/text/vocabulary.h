// The tokens: their bytes, their types and their roles.
#pragma once

#include <array>
#include <boost/unordered/unordered_flat_map.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/metadata.h"
#include "engine/formats/tokenizer_keys.h"
#include "kernels/dtype.h"

namespace outrider::engine {

inline constexpr TokenId kNoToken = -1;

// Turns SentencePiece's U+2581 into spaces.
void append_with_spaces(std::string& bytes, std::string_view text);

class Vocabulary {
 public:
  // Throws ModelError.
  Vocabulary(const Metadata& metadata, bool byte_level);
  Vocabulary(const Vocabulary&) = delete;  // the index points into bytes_
  Vocabulary& operator=(const Vocabulary&) = delete;

  [[nodiscard]] int size() const { return static_cast<int>(types_.size()); }
  [[nodiscard]] bool byte_level() const { return byte_level_; }
  [[nodiscard]] TokenType type(TokenId token) const { return types_[token]; }
  [[nodiscard]] bool is_control(TokenId token) const {
    return type(token) == TokenType::kControl || type(token) == TokenType::kUnknown;
  }
  // Empty for the unused tokens that pad the vocabulary.
  [[nodiscard]] std::string_view piece(TokenId token) const {
    return std::string_view(bytes_).substr(offsets_[token], offsets_[token + 1] - offsets_[token]);
  }

  // These give kNoToken if there is none. `find` prefers a normal token, and never gives a <0xHH> one.
  [[nodiscard]] TokenId find(std::string_view bytes) const;
  [[nodiscard]] TokenId byte_token(char byte) const { return byte_tokens_[static_cast<unsigned char>(byte)]; }

  // The bytes that a normal token's spelling in the file stands for.
  void append_bytes(std::string& bytes, std::string_view spelling) const;
  // The ids under a key, which may be absent. Throws ModelError for one outside the vocabulary.
  [[nodiscard]] std::optional<TokenId> read_id(const Metadata& metadata, const char* key) const;
  [[nodiscard]] std::vector<TokenId> read_ids(const Metadata& metadata, const char* key) const;
  // By its key, or else by its type.
  [[nodiscard]] std::optional<TokenId> find_unknown(const Metadata& metadata) const;
  // One number for each token. Throws ModelError.
  [[nodiscard]] const std::vector<float>& read_scores(const Metadata& metadata) const;

  [[nodiscard]] const std::vector<TokenId>& end_tokens() const { return end_tokens_; }

 private:
  void read_types(const Metadata& metadata, size_t num_tokens);
  void add_piece(TokenId token, const std::string& spelling);
  void build_index();
  void find_end_tokens(const Metadata& metadata);
  [[nodiscard]] TokenId checked_id(int64_t id, const char* key) const;

  bool byte_level_;
  std::vector<TokenType> types_;
  std::string bytes_;            // every piece, end to end
  std::vector<size_t> offsets_;  // [size() + 1]
  boost::unordered_flat_map<std::string_view, TokenId, std::hash<std::string_view>> index_;
  std::array<TokenId, 256> byte_tokens_{};
  std::vector<TokenId> end_tokens_;
};

}  // namespace outrider::engine
