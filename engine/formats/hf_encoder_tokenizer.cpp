#include "engine/formats/hf_encoder_tokenizer.h"

#include "engine/formats/hf_json.h"
#include "engine/formats/printable.h"
#include "engine/formats/tokenizer_keys.h"

namespace outrider::engine {
namespace {

namespace keys = tokenizer_keys;
using namespace hf_json;

[[noreturn]] void refuse_step(const char* stage, const Json& step, const char* model) {
  throw ModelError(std::string("the ") + stage + " " + printable(text_member(step, "type")) +
                   " is not supported with these settings and a " + model + " model");
}

// As the integers that a GGUF array of bytes is read into.
std::vector<int64_t> decode_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::vector<int64_t> bytes;
  size_t bits = 0;
  unsigned num_bits = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) throw ModelError("precompiled_charsmap is not in base64");
    bits = bits << 6U | value;
    num_bits += 6;
    if (num_bits < 8) continue;
    num_bits -= 8;
    bytes.push_back(static_cast<uint8_t>(bits >> num_bits));
  }
  return bytes;
}

void read_bert_steps(const Json& tokenizer, Metadata& metadata) {
  const std::vector<const Json*> normalizers = steps_of(member(tokenizer, "normalizer"), "normalizers");
  const std::vector<const Json*> splitters = steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers");
  if (normalizers.size() != 1 || text_member(*normalizers[0], "type") != "BertNormalizer" || splitters.size() != 1 ||
      text_member(*splitters[0], "type") != "BertPreTokenizer") {
    throw ModelError("a WordPiece model is supported only with BertNormalizer and BertPreTokenizer");
  }
  const Json& normalizer = *normalizers[0];
  if (!member_or(normalizer, "clean_text", true)) refuse_step("normalizer", normalizer, "WordPiece");
  const bool lowers_case = member_or(normalizer, "lowercase", true);
  metadata.set(keys::kLowercase, lowers_case);
  metadata.set(keys::kStripAccents, member_or(normalizer, "strip_accents", lowers_case));
  metadata.set(keys::kIsolatesIdeographs, member_or(normalizer, "handle_chinese_chars", true));
}

// Converters have spelled SentencePiece's treatment of spaces in three ways.
void read_sentencepiece_steps(const Json& tokenizer, Metadata& metadata) {
  bool squeezes = false;
  bool trims = false;
  for (const Json* step : steps_of(member(tokenizer, "normalizer"), "normalizers")) {
    const std::string type = text_member(*step, "type");
    const std::string content = text_member(*step, "content");
    if (type == "Precompiled") {
      metadata.set(keys::kCharacterMap, decode_base64(text_member(*step, "precompiled_charsmap")));
    } else if (type == "Replace" && text_member(member(*step, "pattern"), "Regex") == " {2,}" &&
               (content == " " || content == "▁")) {
      squeezes = true;
    } else if (type == "Strip" && member_or(*step, "strip_right", false)) {
      trims = true;
    } else {
      refuse_step("normalizer", *step, "Unigram");
    }
  }
  bool marks_spaces = false;
  for (const Json* step : steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers")) {
    const std::string type = text_member(*step, "type");
    if (type == "WhitespaceSplit") {
      squeezes = trims = true;
    } else if (type == "Metaspace" && text_member(*step, "replacement") == "▁" &&
               member_or(*step, "add_prefix_space", true) &&
               member_or<std::string>(*step, "prepend_scheme", "always") == "always") {
      marks_spaces = true;
    } else {
      refuse_step("pre-tokenizer", *step, "Unigram");
    }
  }
  if (!marks_spaces) throw ModelError("a Unigram model is supported only with the Metaspace pre-tokenizer");
  if (trims && !squeezes) throw ModelError("the normalizer Strip is supported only where runs of spaces become one");
  metadata.set(keys::kAddSpacePrefix, true);
  metadata.set(keys::kRemoveExtraSpaces, squeezes);
  metadata.set(keys::kKeepsLastSpace, !trims);
}

}  // namespace

std::string hf_tokenizer_type(const Json& tokenizer) {
  const Json& model = tokenizer.at("model");
  const char* implied = member(model, "vocab").is_array()            ? "Unigram"
                        : model.contains("max_input_chars_per_word") ? "WordPiece"
                                                                     : "BPE";
  return member_or<std::string>(model, "type", implied);
}

std::vector<std::string> read_hf_word_piece(const Json& tokenizer, int vocab_size, Metadata& metadata) {
  read_bert_steps(tokenizer, metadata);
  const Json& model = tokenizer.at("model");
  if (member_or(model, "max_input_chars_per_word", kMaxWordPieceCharacters) != kMaxWordPieceCharacters) {
    throw ModelError("max_input_chars_per_word must be " + std::to_string(kMaxWordPieceCharacters));
  }
  const auto prefix = member_or<std::string>(model, "continuing_subword_prefix", "##");
  std::vector<std::string> spellings(vocab_size);
  for (const auto& entry : model.at("vocab").items()) {
    const std::string& piece = entry.key();
    const auto id = token_id(entry.value());
    check_token_id(id, piece, vocab_size);
    spellings[id] = piece.starts_with(prefix) ? piece.substr(prefix.size()) : "▁" + piece;
  }
  metadata.set(keys::kModel, std::string("bert"));
  metadata.set(keys::kUnknown, token_id(model.at("vocab").at(text_member(model, "unk_token"))));
  return spellings;
}

std::vector<std::string> read_hf_unigram(const Json& tokenizer, int vocab_size, Metadata& metadata) {
  read_sentencepiece_steps(tokenizer, metadata);
  const Json& model = tokenizer.at("model");
  if (member_or(model, "byte_fallback", false)) throw ModelError("byte_fallback is not supported in a Unigram model");
  std::vector<std::string> spellings;
  std::vector<float> scores;
  for (const Json& piece : model.at("vocab")) {
    spellings.push_back(piece.at(0).get<std::string>());
    check_token_id(std::ssize(scores), spellings.back(), vocab_size);
    scores.push_back(piece.at(1).get<float>());
  }
  scores.resize(vocab_size);
  metadata.set(keys::kModel, std::string("t5"));
  metadata.set(keys::kScores, std::move(scores));
  metadata.set(keys::kUnknown, token_id(model.at("unk_id")));
  return spellings;
}

}  // namespace outrider::engine
