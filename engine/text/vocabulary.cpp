#include "engine/text/vocabulary.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

namespace keys = tokenizer_keys;

// Files often give only one of a model's end tokens by id, so the rest are known by their spelling.
constexpr std::array<std::string_view, 16> kEndSpellings = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>",       "<|eot_id|>",           "<|eom_id|>",    "<|end|>",
    "<|return|>",    "<|call|>",        "<end_of_turn>",    "<|fim_pad|>",          "<|repo_name|>", "<|file_sep|>",
    "<turn|>",       "<eos>",           "<|tool_response>", "<｜end▁of▁sentence｜>"};

// Byte-level vocabularies spell a printable Latin-1 byte as itself, and the other 68, in order, from U+0100 on.
constexpr auto kByteOfCharacter = [] {
  std::array<int, 256 + 68> table{};
  size_t next_stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[byte] = printable ? byte : -1;
    if (!printable) table[next_stand_in++] = byte;
  }
  return table;
}();

void append_byte_level(std::string& bytes, std::string_view spelling) {
  const size_t start = bytes.size();
  for (std::string_view rest = spelling; !rest.empty();) {
    const Utf8Character character = first_character(rest);
    if (character.code >= kByteOfCharacter.size() || kByteOfCharacter[character.code] < 0) {
      bytes.resize(start);  // a spelling outside the alphabet is plain text
      bytes += spelling;
      return;
    }
    bytes += static_cast<char>(kByteOfCharacter[character.code]);
    rest.remove_prefix(character.num_bytes);
  }
}

unsigned char parse_byte_token(TokenId token, const std::string& spelling) {
  unsigned char byte = 0;
  if (spelling.size() != 6 || !spelling.starts_with("<0x") || spelling[5] != '>' ||
      std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != &spelling[5]) {
    throw ModelError("token " + std::to_string(token) + " is typed as a byte, but is not spelled <0xHH>");
  }
  return byte;
}

}  // namespace

void append_with_spaces(std::string& bytes, std::string_view text) {
  constexpr std::string_view kSpaceMark = "▁";
  for (size_t mark = 0; (mark = text.find(kSpaceMark)) != std::string_view::npos;) {
    bytes.append(text.substr(0, mark)) += ' ';
    text.remove_prefix(mark + kSpaceMark.size());
  }
  bytes += text;
}

Vocabulary::Vocabulary(const Metadata& metadata, bool byte_level) : byte_level_(byte_level) {
  const std::vector<std::string>* spellings = metadata.texts(keys::kTokens);
  if (spellings == nullptr || spellings->empty()) throw ModelError(std::string(keys::kTokens) + " is missing or empty");
  read_types(metadata, spellings->size());
  byte_tokens_.fill(kNoToken);
  offsets_.reserve(spellings->size() + 1);
  offsets_.push_back(0);
  for (TokenId token = 0; token < size(); ++token) {
    add_piece(token, (*spellings)[token]);
    offsets_.push_back(bytes_.size());
  }
  build_index();
  find_end_tokens(metadata);
}

void Vocabulary::read_types(const Metadata& metadata, size_t num_tokens) {
  types_.assign(num_tokens, TokenType::kNormal);
  const std::vector<int64_t>* types = metadata.integers(keys::kTokenTypes);
  if (types == nullptr) return;
  if (types->size() != num_tokens) {
    throw ModelError(std::string(keys::kTokenTypes) + " has " + std::to_string(types->size()) + " entries for " +
                     std::to_string(num_tokens) + " tokens");
  }
  for (size_t token = 0; token < num_tokens; ++token) {
    const int64_t type = (*types)[token];
    if (type < 0 || type > static_cast<int64_t>(TokenType::kByte)) {
      throw ModelError("token " + std::to_string(token) + " has the unknown type " + std::to_string(type));
    }
    types_[token] = type == 0 ? TokenType::kUnused : static_cast<TokenType>(type);  // 0 is "undefined"
  }
}

void Vocabulary::add_piece(TokenId token, const std::string& spelling) {
  if (type(token) == TokenType::kUnused) return;
  if (type(token) == TokenType::kByte) {
    const unsigned char byte = parse_byte_token(token, spelling);
    byte_tokens_[byte] = token;
    bytes_ += static_cast<char>(byte);
  } else if (is_control(token) || (byte_level_ && type(token) == TokenType::kUserDefined)) {
    bytes_ += spelling;
  } else {
    append_bytes(bytes_, spelling);
  }
}

void Vocabulary::build_index() {
  index_.reserve(types_.size());
  for (TokenId token = 0; token < size(); ++token) {
    if (type(token) == TokenType::kByte || piece(token).empty()) continue;
    const auto [entry, is_new] = index_.emplace(piece(token), token);
    if (!is_new && type(token) == TokenType::kNormal && type(entry->second) != TokenType::kNormal)
      entry->second = token;
  }
  if (!byte_level_) return;
  for (size_t value = 0; value < byte_tokens_.size(); ++value) {
    const auto byte = static_cast<char>(value);
    if (const TokenId token = find({&byte, 1}); token != kNoToken) byte_tokens_[value] = token;
  }
}

void Vocabulary::find_end_tokens(const Metadata& metadata) {
  end_tokens_ = read_ids(metadata, keys::kEndTokens);
  for (const char* key : {keys::kEos, keys::kEot, keys::kEom}) {
    if (const std::optional<TokenId> token = read_id(metadata, key)) end_tokens_.push_back(*token);
  }
  for (const std::string_view spelling : kEndSpellings) {
    const TokenId token = find(spelling);
    // Where there are channels, <|end|> closes one message of several in a reply.
    if (token == kNoToken || (spelling == "<|end|>" && find("<|channel|>") != kNoToken)) continue;
    types_[token] = TokenType::kControl;  // some converters leave these as ordinary tokens
    end_tokens_.push_back(token);
  }
  // Several vocabularies hold this as an ordinary HTML tag, which Gemma's files may type as control.
  if (const TokenId token = find("</s>"); token != kNoToken && is_control(token) && find("<turn|>") == kNoToken) {
    end_tokens_.push_back(token);
  }
  std::ranges::sort(end_tokens_);
  end_tokens_.erase(std::unique(end_tokens_.begin(), end_tokens_.end()), end_tokens_.end());
}

TokenId Vocabulary::find(std::string_view bytes) const {
  const auto entry = index_.find(bytes);
  return entry == index_.end() ? kNoToken : entry->second;
}

void Vocabulary::append_bytes(std::string& bytes, std::string_view spelling) const {
  if (byte_level_) {
    append_byte_level(bytes, spelling);
  } else {
    append_with_spaces(bytes, spelling);
  }
}

TokenId Vocabulary::checked_id(int64_t id, const char* key) const {
  if (id < 0 || id >= size()) {
    throw ModelError(std::string(key) + " names token " + std::to_string(id) + ", but the vocabulary has " +
                     std::to_string(size()));
  }
  return static_cast<TokenId>(id);
}

std::optional<TokenId> Vocabulary::read_id(const Metadata& metadata, const char* key) const {
  const std::optional<int64_t> id = metadata.integer(key);
  if (!id || *id == -1 || *id == 0xFFFFFFFF) return std::nullopt;  // converters write -1, signed or not, for none
  return checked_id(*id, key);
}

std::vector<TokenId> Vocabulary::read_ids(const Metadata& metadata, const char* key) const {
  std::vector<TokenId> tokens;
  if (const std::vector<int64_t>* ids = metadata.integers(key)) {
    for (const int64_t id : *ids) tokens.push_back(checked_id(id, key));
  }
  return tokens;
}

std::optional<TokenId> Vocabulary::find_unknown(const Metadata& metadata) const {
  if (const std::optional<TokenId> token = read_id(metadata, keys::kUnknown)) return token;
  const auto typed = std::ranges::find(types_, TokenType::kUnknown);
  return typed == types_.end() ? std::nullopt : std::optional(static_cast<TokenId>(typed - types_.begin()));
}

const std::vector<float>& Vocabulary::read_scores(const Metadata& metadata) const {
  const std::vector<float>* scores = metadata.numbers(keys::kScores);
  if (scores == nullptr) throw ModelError(std::string(keys::kScores) + " is missing");
  if (std::ssize(*scores) != size()) {
    throw ModelError(std::string(keys::kScores) + " has " + std::to_string(scores->size()) + " entries for " +
                     std::to_string(size()) + " tokens");
  }
  if (std::ranges::any_of(*scores, [](float score) { return std::isnan(score); })) {
    throw ModelError(std::string(keys::kScores) + " holds a score that is not a number");
  }
  return *scores;
}

}  // namespace outrider::engine
