#include "engine/text/word_piece.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>
#include <utility>

#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

namespace keys = tokenizer_keys;

utf8proc_category_t category_of(char32_t code) { return utf8proc_category(static_cast<utf8proc_int32_t>(code)); }

bool is_dropped(char32_t code) {
  if (code == '\t' || code == '\n' || code == '\r') return false;
  const utf8proc_category_t category = category_of(code);
  return code == U'\uFFFD' || category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
         category == UTF8PROC_CATEGORY_CO;
}

// In ASCII, symbols count too.
bool is_punctuation(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return category >= UTF8PROC_CATEGORY_PC && category <= (code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

bool is_ideograph(char32_t code) {
  static constexpr auto kBlocks = std::to_array<std::pair<char32_t, char32_t>>({{0x3400, 0x4DBF},
                                                                                {0x4E00, 0x9FFF},
                                                                                {0xF900, 0xFAFF},
                                                                                {0x20000, 0x2A6DF},
                                                                                {0x2A700, 0x2B81F},
                                                                                {0x2B920, 0x2CEAF},
                                                                                {0x2F800, 0x2FA1F}});
  return code >= kBlocks[0].first && std::ranges::any_of(kBlocks, [code](const auto& block) {
           return code >= block.first && code <= block.second;
         });
}

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) != 0x80; }

TokenId find_role(const Metadata& metadata, const Vocabulary& vocabulary, std::initializer_list<const char*> id_keys,
                  const std::string& usual_spelling) {
  for (const char* key : id_keys) {
    if (const std::optional<TokenId> token = vocabulary.read_id(metadata, key)) return *token;
  }
  const TokenId token = vocabulary.find(usual_spelling);
  if (token == kNoToken) {
    throw ModelError(std::string(*id_keys.begin()) + " is missing, and the vocabulary has no " + usual_spelling);
  }
  return token;
}

}  // namespace

WordPiece::WordPiece(const Metadata& metadata, const Vocabulary& vocabulary)
    : vocabulary_(vocabulary),
      lowers_case_(metadata.boolean(keys::kLowercase).value_or(true)),
      strips_accents_(metadata.boolean(keys::kStripAccents).value_or(lowers_case_)),
      isolates_ideographs_(metadata.boolean(keys::kIsolatesIdeographs).value_or(true)),
      unknown_(find_role(metadata, vocabulary, {keys::kUnknown}, "[UNK]")),
      opening_(find_role(metadata, vocabulary, {keys::kCls, keys::kBos}, "[CLS]")),
      closing_(find_role(metadata, vocabulary, {keys::kSep, keys::kEos}, "[SEP]")) {
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    longest_piece_bytes_ = std::max(longest_piece_bytes_, vocabulary.piece(token).size());
  }
}

void WordPiece::encode(std::string_view text, std::vector<TokenId>& tokens) const {
  const std::string words = separate_words(text);
  for (std::string_view rest = words; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' ', 1));
    if (word.size() > 1) encode_word(word, tokens);
    rest.remove_prefix(word.size());
  }
}

std::string WordPiece::separate_words(std::string_view text) const {
  std::string words = " ";
  while (!text.empty()) {
    const Utf8Character character = first_character(text);
    text.remove_prefix(character.num_bytes);
    if (is_dropped(character.code)) continue;
    const bool stands_alone = isolates_ideographs_ && is_ideograph(character.code);
    if (stands_alone) words += ' ';
    std::array<utf8proc_int32_t, 4> parts{static_cast<utf8proc_int32_t>(character.code)};  // no decomposition is longer
    const utf8proc_ssize_t num_parts =
        strips_accents_ && character.code >= 0x80
            ? utf8proc_decompose_char(parts[0], parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr)
            : 1;
    for (const utf8proc_int32_t part : std::span(parts).first(num_parts)) append_folded(part, words);
    if (stands_alone) words += ' ';
  }
  return words;
}

void WordPiece::append_folded(char32_t code, std::string& text) const {
  if (strips_accents_ && category_of(code) == UTF8PROC_CATEGORY_MN) return;
  if (is_white_space(code)) {
    text += ' ';
  } else if (is_punctuation(code)) {
    append_utf8(text += ' ', code);
    text += ' ';
  } else if (lowers_case_ && code == U'\u0130') {
    text += "i\u0307";  // the one letter whose lower case is two characters
  } else {
    append_utf8(text, lowers_case_ ? utf8proc_tolower(static_cast<utf8proc_int32_t>(code)) : code);
  }
}

// A word with any gap is unknown as a whole.
void WordPiece::encode_word(std::string_view word, std::vector<TokenId>& tokens) const {
  if (std::ranges::count_if(word.substr(1), starts_character) > kMaxWordPieceCharacters) {
    return tokens.push_back(unknown_);
  }
  const size_t num_earlier_tokens = tokens.size();
  while (!word.empty()) {
    TokenId token = kNoToken;
    size_t num_bytes = std::min(word.size(), longest_piece_bytes_);
    for (; num_bytes > 0; --num_bytes) {
      token = vocabulary_.find(word.substr(0, num_bytes));
      if (token != kNoToken && !vocabulary_.is_control(token) && vocabulary_.piece(token) != " ") break;
    }
    if (num_bytes == 0) {
      tokens.resize(num_earlier_tokens);
      return tokens.push_back(unknown_);
    }
    tokens.push_back(token);
    word.remove_prefix(num_bytes);
  }
}

}  // namespace outrider::engine
