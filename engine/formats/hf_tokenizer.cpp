#include "engine/formats/hf_tokenizer.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "engine/formats/hf_encoder_tokenizer.h"
#include "engine/formats/hf_json.h"
#include "engine/formats/printable.h"
#include "engine/formats/tokenizer_keys.h"

namespace outrider::engine {
namespace {

namespace fs = std::filesystem;
namespace keys = tokenizer_keys;
using namespace hf_json;

constexpr int kMaxVocabSize = 1 << 22;

// The fields of a protocol buffer message, one at a time.
class ProtoFields {
 public:
  explicit ProtoFields(std::string_view message) : rest_(message) {}

  bool next() {
    if (rest_.empty()) return false;
    const uint64_t tag = varint();
    const uint64_t wire_type = tag & 7U;
    number = tag >> 3U;
    integer = wire_type == 0 ? varint() : 0;
    if (wire_type > 2 && wire_type != 5) throw ModelError("this is not a SentencePiece model");
    bytes = take(wire_type == 0 ? 0 : wire_type == 1 ? 8 : wire_type == 2 ? varint() : 4);
    return true;
  }

  uint64_t number = 0;
  uint64_t integer = 0;
  std::string_view bytes;

 private:
  std::string_view take(uint64_t num_bytes) {
    if (num_bytes > rest_.size()) throw ModelError("the file is cut off, or is not a SentencePiece model");
    const std::string_view taken = rest_.substr(0, num_bytes);
    rest_.remove_prefix(num_bytes);
    return taken;
  }

  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    return value;
  }

  std::string_view rest_;
};

class Converter {
 public:
  Converter(int vocab_size, Metadata& metadata)
      : metadata_(metadata), spellings_(vocab_size), types_(vocab_size, static_cast<int64_t>(TokenType::kUnused)) {}

  void read_tokenizer_json(const Json& tokenizer) {
    const std::string type = hf_tokenizer_type(tokenizer);
    if (type == "BPE") {
      read_normalizer(member(tokenizer, "normalizer"));
      read_pre_tokenizer(member(tokenizer, "pre_tokenizer"));
      read_bpe(tokenizer.at("model"));
    } else if (type == "WordPiece" || type == "Unigram") {
      const auto read = type == "WordPiece" ? read_hf_word_piece : read_hf_unigram;
      std::vector<std::string> spellings = read(tokenizer, static_cast<int>(spellings_.size()), metadata_);
      for (int64_t id = 0; id < std::ssize(spellings); ++id) {
        if (!spellings[id].empty()) set_token(id, std::move(spellings[id]), TokenType::kNormal);
      }
    } else {
      throw ModelError("the tokenizer model " + printable(type) + " is not supported; BPE, WordPiece and Unigram are");
    }
    for (const Json& token : member(tokenizer, "added_tokens")) add_token(token_id(token.at("id")), token);
    read_post_processor(member(tokenizer, "post_processor"));
  }

  // Field numbers are those of sentencepiece_model.proto.
  void read_sentencepiece(std::string_view model) {
    std::vector<float> scores;
    bool is_bpe = false;
    bool rewrites_text = false;
    bool removes_spaces = true;
    for (ProtoFields part(model); part.next();) {
      if (part.number == 1) read_piece(part.bytes, scores);
      if (part.number != 2 && part.number != 3) continue;
      for (ProtoFields field(part.bytes); field.next();) {
        if (part.number == 2 && field.number == 3) is_bpe = field.integer == 2;
        if (part.number == 3 && field.number == 2) rewrites_text = !field.bytes.empty();
        if (part.number == 3 && field.number == 3) metadata_.set(keys::kAddSpacePrefix, field.integer != 0);
        if (part.number == 3 && field.number == 4) removes_spaces = field.integer != 0;
      }
    }
    if (!is_bpe) throw ModelError("only SentencePiece models of type BPE are supported");
    if (rewrites_text || removes_spaces) throw ModelError("SentencePiece models that normalise text are not supported");
    scores.resize(spellings_.size());
    metadata_.set(keys::kModel, std::string("llama"));
    metadata_.set(keys::kScores, std::move(scores));
  }

  // Of what tokenizer.json also says, that file's word stands.
  void read_tokenizer_config(const Json& config, bool has_tokenizer_json) {
    if (!has_tokenizer_json) {
      for (const auto& entry : member(config, "added_tokens_decoder").items()) {
        add_token(token_id(Json::parse(entry.key())), entry.value());
      }
      if (!member_or(config, "legacy", true)) metadata_.set(keys::kPrependScheme, std::string("first"));
      if (!member_or(config, "add_prefix_space", true)) metadata_.set(keys::kAddSpacePrefix, false);
    }
    for (const auto& [name, key] : {std::pair{"bos_token", keys::kBos}, {"eos_token", keys::kEos}}) {
      const Json& token = member(config, name);
      if (token.is_null()) continue;
      const int64_t id = id_of(token.is_object() ? text_member(token, "content") : token.get<std::string>());
      set_if_absent(key, id);
      if (key == keys::kEos) end_tokens_.insert(id);
    }
    for (const auto& [name, key] : {std::pair{"add_bos_token", keys::kAddBos}, {"add_eos_token", keys::kAddEos}}) {
      if (const Json& flag = member(config, name); !flag.is_null()) set_if_absent(key, flag.get<bool>());
    }
    read_chat_template(member(config, "chat_template"));
  }

  // One template, or a list of named ones.
  void read_chat_template(const Json& source) {
    if (source.is_string()) {
      metadata_.set(keys::kChatTemplate, source.get<std::string>());
      return;
    }
    for (const Json& named : source) {
      const std::string name = named.at("name").get<std::string>();
      metadata_.set(keys::kChatTemplate + (name == "default" ? "" : "." + name), text_member(named, "template"));
    }
  }

  void read_end_tokens(const Json& config) {
    for (const Json* section : {&config, &member(config, "text_config")}) {
      for (const Json& entry : member(*section, "eos_token_id")) {  // a number iterates as a list of one
        if (!entry.is_number()) throw ModelError("eos_token_id must be a number or a list of numbers");
        const auto id = token_id(entry);
        if (id < 0 || id >= std::ssize(spellings_)) continue;  // configurations keep their class's stale default
        end_tokens_.insert(id);
        set_if_absent(keys::kEos, id);
      }
      const auto bos = member_or<int64_t>(*section, "bos_token_id", -1);
      if (bos >= 0 && bos < std::ssize(spellings_) && metadata_.boolean(keys::kAddBos).value_or(!byte_level_)) {
        set_if_absent(keys::kBos, bos);
      }
    }
  }

  void finish() {
    for (size_t id = 0; id < spellings_.size(); ++id) {
      if (spellings_[id].empty()) spellings_[id] = "[PAD" + std::to_string(id) + "]";
    }
    metadata_.set(keys::kTokens, std::move(spellings_));
    metadata_.set(keys::kTokenTypes, std::move(types_));
    metadata_.set(keys::kEndTokens, std::vector<int64_t>(end_tokens_.begin(), end_tokens_.end()));
    metadata_.set(keys::kLeftStripTokens, std::move(left_strip_tokens_));
    metadata_.set(keys::kRightStripTokens, std::move(right_strip_tokens_));
  }

 private:
  void set_if_absent(const char* key, Metadata::Value value) {
    if (metadata_.find(key) == nullptr) metadata_.set(key, std::move(value));
  }

  void set_token(int64_t id, std::string spelling, TokenType type) {
    check_token_id(id, spelling, std::ssize(spellings_));
    spellings_[id] = std::move(spelling);
    types_[id] = static_cast<int64_t>(type);
  }

  void add_token(int64_t id, const Json& token) {
    if (id >= std::ssize(spellings_)) return;  // the model has no row for it, so its spelling stays text
    const bool is_special = member_or(token, "special", false);
    set_token(id, token.at("content").get<std::string>(), is_special ? TokenType::kControl : TokenType::kUserDefined);
    if (member_or(token, "lstrip", false)) left_strip_tokens_.push_back(id);
    if (member_or(token, "rstrip", false)) right_strip_tokens_.push_back(id);
  }

  [[nodiscard]] int64_t id_of(const std::string& spelling) const {
    const auto token = std::ranges::find(spellings_, spelling);
    if (token == spellings_.end()) throw ModelError("the token " + printable(spelling) + " is not in the vocabulary");
    return token - spellings_.begin();
  }

  void read_piece(std::string_view piece, std::vector<float>& scores) {
    std::string_view spelling;
    float score = 0;
    uint64_t type = 1;
    for (ProtoFields field(piece); field.next();) {
      if (field.number == 1) spelling = field.bytes;
      if (field.number == 2 && field.bytes.size() == sizeof score)
        std::memcpy(&score, field.bytes.data(), sizeof score);
      if (field.number == 3) type = field.integer;
    }
    set_token(std::ssize(scores), std::string(spelling), static_cast<TokenType>(type));
    scores.push_back(score);
  }

  void read_normalizer(const Json& normalizer) {
    metadata_.set(keys::kAddSpacePrefix, false);
    for (const Json* step : steps_of(normalizer, "normalizers")) {
      const std::string type = text_member(*step, "type");
      if (type == "NFC") {
        metadata_.set(keys::kNfc, true);
      } else if (type == "Prepend" && text_member(*step, "prepend") == "▁") {
        metadata_.set(keys::kAddSpacePrefix, true);
      } else if (type == "Replace" && text_member(member(*step, "pattern"), "String") == " " &&
                 text_member(*step, "content") == "▁") {
        marks_spaces_ = true;
      } else {
        throw ModelError("the normalizer " + printable(type) + " is not supported");
      }
    }
  }

  void set_prepend_scheme(const std::string& scheme) {
    if (scheme == "never") return;
    metadata_.set(keys::kAddSpacePrefix, true);
    metadata_.set(keys::kPrependScheme, scheme);
  }

  void read_pre_tokenizer(const Json& pre_tokenizer) {
    std::vector<std::string> patterns;
    for (const Json* step : steps_of(pre_tokenizer, "pretokenizers")) {
      const std::string type = text_member(*step, "type");
      const std::string regex = text_member(member(*step, "pattern"), "Regex");
      const bool adds_space = member_or(*step, "add_prefix_space", false);
      if (byte_level_) throw ModelError("a pre-tokenizer after ByteLevel is not supported");
      // Gemma's cuts at the spaces that its normalizer has already replaced.
      if (type == "Split" && marks_spaces_ && text_member(member(*step, "pattern"), "String") == " ") continue;
      if (type == "Split" && !regex.empty() && text_member(*step, "behavior") == "Isolated") {
        patterns.push_back(regex);
      } else if (type == "Digits") {
        patterns.emplace_back(member_or(*step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
      } else if (type == "ByteLevel" && (!adds_space || patterns.empty())) {
        byte_level_ = true;
        if (adds_space) set_prepend_scheme("always");
        if (member_or(*step, "use_regex", true)) patterns.emplace_back(kGpt2SplitPattern);
      } else if (type == "Metaspace" && text_member(*step, "replacement") == "▁" && patterns.empty()) {
        marks_spaces_ = true;
        const bool may_prepend = member_or(*step, "add_prefix_space", true);
        set_prepend_scheme(member_or<std::string>(*step, "prepend_scheme", may_prepend ? "always" : "never"));
        if (member_or(*step, "split", true)) patterns.emplace_back(" [^ ]*");
      } else {
        throw ModelError("the pre-tokenizer " + printable(type) + " is not supported with these settings");
      }
    }
    if (byte_level_ == marks_spaces_) throw ModelError("the tokenizer is neither byte-level nor like SentencePiece");
    metadata_.set(keys::kModel, std::string(byte_level_ ? "gpt2" : "llama"));
    metadata_.set(keys::kSplitPatterns, std::move(patterns));
  }

  void read_bpe(const Json& model) {
    for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!text_member(model, affix).empty()) throw ModelError(std::string(affix) + " is not supported");
    }
    const bool byte_fallback = !byte_level_ && member_or(model, "byte_fallback", false);
    for (const auto& entry : model.at("vocab").items()) {
      const std::string& spelling = entry.key();
      const bool is_byte = byte_fallback && spelling.size() == 6 && spelling.starts_with("<0x") && spelling[5] == '>';
      set_token(token_id(entry.value()), spelling, is_byte ? TokenType::kByte : TokenType::kNormal);
    }
    std::vector<std::string> merges;
    for (const Json& merge : model.at("merges")) {
      merges.push_back(merge.is_string() ? merge.get<std::string>()
                                         : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>());
    }
    metadata_.set(keys::kMerges, std::move(merges));
    metadata_.set(keys::kWholeWords, member_or(model, "ignore_merges", false));
    if (const std::string unknown = text_member(model, "unk_token"); !unknown.empty() && !byte_level_) {
      metadata_.set(keys::kUnknown, id_of(unknown));
    }
  }

  void read_post_processor(const Json& post_processor) {
    for (const Json* step : steps_of(post_processor, "processors")) {
      const std::string type = text_member(*step, "type");
      if (type == "BertProcessing" || type == "RobertaProcessing") {
        metadata_.set(keys::kAddBos, true);
        metadata_.set(keys::kAddEos, true);
        metadata_.set(keys::kBos, token_id(step->at("cls").at(1)));
        metadata_.set(keys::kEos, token_id(step->at("sep").at(1)));
      }
      if (type != "TemplateProcessing") continue;
      metadata_.set(keys::kAddBos, false);
      metadata_.set(keys::kAddEos, false);
      bool is_past_text = false;
      for (const Json& part : step->at("single")) {
        if (part.contains("Sequence")) {
          is_past_text = true;
          continue;
        }
        metadata_.set(is_past_text ? keys::kAddEos : keys::kAddBos, true);
        metadata_.set(is_past_text ? keys::kEos : keys::kBos, id_of(text_member(part.at("SpecialToken"), "id")));
      }
    }
  }

  Metadata& metadata_;
  std::vector<std::string> spellings_;
  std::vector<int64_t> types_;
  std::vector<int64_t> left_strip_tokens_;
  std::vector<int64_t> right_strip_tokens_;
  std::set<int64_t> end_tokens_;
  bool byte_level_ = false;
  bool marks_spaces_ = false;
};

}  // namespace

void add_hf_tokenizer(const fs::path& folder, int vocab_size, Metadata& metadata) {
  if (vocab_size <= 0 || vocab_size > kMaxVocabSize) {
    throw ModelError("vocab_size is " + std::to_string(vocab_size) + ", outside 1 to " + std::to_string(kMaxVocabSize));
  }
  Converter converter(vocab_size, metadata);
  const auto read_json = [&](const char* name, const auto& use) {
    return read_if_present(folder / name, [&](const std::string& text) { use(parse_json_object(text)); });
  };
  const bool has_json = read_json("tokenizer.json", [&](const Json& json) { converter.read_tokenizer_json(json); });
  if (!has_json && !read_if_present(folder / "tokenizer.model",
                                    [&](const std::string& model) { converter.read_sentencepiece(model); })) {
    throw ModelError("the folder has neither tokenizer.json nor tokenizer.model");
  }
  read_json("tokenizer_config.json", [&](const Json& json) { converter.read_tokenizer_config(json, has_json); });
  for (const char* name : {"generation_config.json", "config.json"}) {
    read_json(name, [&](const Json& json) { converter.read_end_tokens(json); });
  }
  if (metadata.find(keys::kChatTemplate) == nullptr) {  // a multimodal model may keep it with its processor
    read_json("chat_template.json",
              [&](const Json& json) { converter.read_chat_template(member(json, "chat_template")); });
  }
  for (const auto& file : {std::pair{"chat_template.jinja", keys::kChatTemplate},
                           {"additional_chat_templates/tool_use.jinja", keys::kToolChatTemplate}}) {
    read_if_present(folder / file.first, [&](const std::string& source) { metadata.set(file.second, source); });
  }
  converter.finish();
}

}  // namespace outrider::engine
