#include "engine/text/unigram.h"

#include <algorithm>

#include "engine/text/utf8.h"

namespace outrider::engine {
namespace {

namespace keys = tokenizer_keys;

constexpr double kUnknownPenalty = 10;    // below the rarest piece
constexpr size_t kMaxUnigramBytes = 512;  // each place in a word costs up to so many look-ups

}  // namespace

Unigram::Unigram(const Metadata& metadata, const Vocabulary& vocabulary, bool adds_space_prefix)
    : vocabulary_(vocabulary),
      character_map_(metadata),
      scores_(vocabulary.read_scores(metadata)),
      unknown_(vocabulary.find_unknown(metadata).value_or(kNoToken)),
      adds_space_prefix_(adds_space_prefix),
      squeezes_spaces_(metadata.boolean(keys::kRemoveExtraSpaces).value_or(false)),
      keeps_last_space_(!squeezes_spaces_ || metadata.boolean(keys::kKeepsLastSpace).value_or(false)) {
  if (unknown_ == kNoToken) throw ModelError(std::string(keys::kUnknown) + " is missing");
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    const std::string_view piece = vocabulary.piece(token);
    if (vocabulary.type(token) != TokenType::kNormal || piece.empty()) continue;
    if (piece.size() > kMaxUnigramBytes) {
      throw ModelError("token " + std::to_string(token) + " is longer than " + std::to_string(kMaxUnigramBytes) +
                       " bytes");
    }
    size_t& longest_bytes = longest_piece_bytes_[static_cast<unsigned char>(piece[0])];
    longest_bytes = std::max(longest_bytes, piece.size());
    unknown_score_ = std::min(unknown_score_, scores_[token] - kUnknownPenalty);
  }
}

void Unigram::encode(std::string_view text, std::vector<TokenId>& tokens) const {
  const std::string words = normalize(text);
  std::vector<Cut> cuts;
  for (std::string_view rest = words; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' ', 1));
    encode_word(word, cuts, tokens);
    rest.remove_prefix(word.size());
  }
}

std::string Unigram::normalize(std::string_view text) const {
  std::string mapped;
  append_with_spaces(mapped, character_map_.apply(replace_invalid_utf8(text)));
  std::string words = adds_space_prefix_ && !mapped.empty() && mapped[0] != ' ' ? " " : "";
  for (std::string_view rest = mapped; !rest.empty();) {
    const Utf8Character character = first_character(rest);
    if (keeps_last_space_ ? character.code != ' ' : !is_white_space(character.code)) {
      words += rest.substr(0, character.num_bytes);
    } else if (!squeezes_spaces_ || !words.ends_with(' ')) {
      words += ' ';
    }
    rest.remove_prefix(character.num_bytes);
  }
  if (!keeps_last_space_ && words.ends_with(' ')) words.pop_back();
  return words;
}

void Unigram::encode_word(std::string_view word, std::vector<Cut>& cuts, std::vector<TokenId>& tokens) const {
  cuts.assign(word.size() + 1, {});
  for (size_t begin = 0; begin < word.size();) {
    const auto offer = [&](TokenId token, size_t num_bytes, double score) {
      Cut& cut = cuts[begin + num_bytes];
      score += cuts[begin].score;
      if (cut.last_token == kNoToken || score > cut.score) cut = {score, token, static_cast<uint32_t>(num_bytes)};
    };
    const std::string_view rest = word.substr(begin);
    const size_t character_bytes = first_character(rest).num_bytes;
    const size_t max_bytes = std::min(rest.size(), longest_piece_bytes_[static_cast<unsigned char>(rest[0])]);
    bool is_known = false;
    for (size_t num_bytes = character_bytes; num_bytes <= max_bytes; ++num_bytes) {
      const TokenId token = vocabulary_.find(rest.substr(0, num_bytes));
      if (token == kNoToken || vocabulary_.is_control(token)) continue;
      offer(token, num_bytes, scores_[token]);
      is_known = is_known || num_bytes == character_bytes;
    }
    if (!is_known) offer(unknown_, character_bytes, unknown_score_);
    begin += character_bytes;
  }

  const auto num_earlier_tokens = std::ssize(tokens);
  for (size_t end = word.size(); end > 0; end -= cuts[end].last_token_bytes) {
    const TokenId token = cuts[end].last_token;
    if (token != unknown_ || end == word.size() || tokens.back() != unknown_) tokens.push_back(token);
  }
  std::reverse(tokens.begin() + num_earlier_tokens, tokens.end());
}

}  // namespace outrider::engine
