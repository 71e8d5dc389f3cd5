#include "engine/text/tokenizer.h"

#include <stdexcept>

#include "engine/text/added_tokens.h"
#include "engine/text/merger.h"
#include "engine/text/nfc.h"
#include "engine/text/recipe.h"
#include "engine/text/splitter.h"
#include "engine/text/unigram.h"
#include "engine/text/utf8.h"
#include "engine/text/vocabulary.h"
#include "engine/text/word_piece.h"

namespace outrider::engine {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 29U;  // NFC can triple a text, and the merger counts in 31 bits

bool wants_space(SpacePrefix prefix, std::string_view run, bool begins_text) {
  if (prefix == SpacePrefix::kNone || prefix == SpacePrefix::kEveryRun) return prefix == SpacePrefix::kEveryRun;
  return !run.starts_with(' ') && (begins_text || prefix == SpacePrefix::kEveryRunIfMissing);
}

}  // namespace

struct Tokenizer::Impl {
  explicit Impl(const Metadata& metadata)
      : recipe(read_recipe(metadata)),
        vocabulary(metadata, recipe.byte_level),
        added_tokens(metadata, vocabulary),
        splitter(recipe.split_patterns),
        bos(vocabulary.read_id(metadata, tokenizer_keys::kBos)),
        eos(vocabulary.read_id(metadata, tokenizer_keys::kEos)),
        infill_tokens(find_infill_tokens(metadata, vocabulary)) {
    if (recipe.algorithm == Algorithm::kWordPiece) {
      word_piece.emplace(metadata, vocabulary);
      bos = word_piece->opening_token();
      eos = word_piece->closing_token();
    } else if (recipe.algorithm == Algorithm::kUnigram) {
      unigram.emplace(metadata, vocabulary, recipe.space_prefix != SpacePrefix::kNone);
    } else {
      merger.emplace(metadata, vocabulary, /*uses_scores=*/!recipe.byte_level && !recipe.has_dummy_scores);
    }
  }

  // A run holds no added token.
  void encode_run(std::string_view run, bool begins_text, std::vector<TokenId>& tokens) const {
    if (run.empty()) return;
    if (word_piece) return word_piece->encode(run, tokens);
    if (unigram) return unigram->encode(run, tokens);
    std::string prepared;
    if (recipe.byte_level) {
      prepared = run;
    } else {
      append_with_spaces(prepared, run);
    }
    if (wants_space(recipe.space_prefix, prepared, begins_text)) prepared.insert(0, 1, ' ');

    Merger::Workspace workspace;
    for (std::string_view rest = prepared; !rest.empty();) {
      const size_t num_valid = num_valid_bytes(rest);
      if (num_valid > 0) {
        encode_valid(rest.substr(0, num_valid), workspace, tokens);
      } else {
        merger->encode(rest.substr(0, 1), workspace, tokens);
      }
      rest.remove_prefix(std::max<size_t>(num_valid, 1));
    }
  }

  void encode_valid(std::string_view text, Merger::Workspace& workspace, std::vector<TokenId>& tokens) const {
    const std::string normalized = recipe.nfc ? to_nfc(text) : std::string();
    for (const std::string_view word : splitter.split(recipe.nfc ? normalized : text)) {
      const bool may_be_whole = recipe.whole_words || (recipe.whole_newline_runs && word.starts_with('\n'));
      const TokenId whole = may_be_whole ? merger->find_ordinary(word) : kNoToken;
      if (whole != kNoToken) {
        tokens.push_back(whole);
      } else {
        merger->encode(word, workspace, tokens);
      }
    }
  }

  Recipe recipe;
  Vocabulary vocabulary;
  AddedTokens added_tokens;
  Splitter splitter;
  std::optional<Merger> merger;  // there is one of these three
  std::optional<WordPiece> word_piece;
  std::optional<Unigram> unigram;
  std::optional<TokenId> bos;
  std::optional<TokenId> eos;
  InfillTokens infill_tokens;
};

Tokenizer::Tokenizer(const Metadata& metadata) : impl_(std::make_unique<const Impl>(metadata)) {}
Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, EncodeOptions options) const {
  if (text.size() > kMaxTextBytes) throw std::length_error("a text of more than 512 MiB cannot be tokenized");
  std::vector<TokenId> tokens;
  if (options.add_special && impl_->recipe.add_bos && impl_->bos) tokens.push_back(*impl_->bos);
  size_t position = 0;
  while (const std::optional<AddedTokens::Match> match = impl_->added_tokens.find(text, position, options)) {
    impl_->encode_run(text.substr(position, match->range.begin - position), position == 0, tokens);
    tokens.push_back(match->token);
    position = match->range.end;
  }
  impl_->encode_run(text.substr(position), position == 0, tokens);
  if (options.add_special && impl_->recipe.add_eos && impl_->eos) tokens.push_back(*impl_->eos);
  return tokens;
}

std::string Tokenizer::decode(std::span<const TokenId> tokens) const {
  std::string text;
  for (const TokenId token : tokens) text += piece(token);
  const bool has_prefix = !impl_->recipe.byte_level && impl_->recipe.space_prefix != SpacePrefix::kNone;
  if (has_prefix && text.starts_with(' ')) text.erase(0, 1);
  return text;
}

std::string_view Tokenizer::piece(TokenId token) const { return impl_->vocabulary.piece(token); }
int Tokenizer::vocab_size() const { return impl_->vocabulary.size(); }
bool Tokenizer::is_control(TokenId token) const { return impl_->vocabulary.is_control(token); }
std::optional<TokenId> Tokenizer::bos() const { return impl_->bos; }
std::optional<TokenId> Tokenizer::eos() const { return impl_->eos; }
bool Tokenizer::adds_bos() const { return impl_->recipe.add_bos && impl_->bos.has_value(); }
const std::vector<TokenId>& Tokenizer::end_tokens() const { return impl_->vocabulary.end_tokens(); }
const InfillTokens& Tokenizer::infill_tokens() const { return impl_->infill_tokens; }

}  // namespace outrider::engine
