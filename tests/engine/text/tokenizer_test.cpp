#include "engine/text/tokenizer.h"

#include <cmath>
#include <random>

#include "engine/text/nfc.h"
#include "engine/text/recipe.h"
#include "engine/text/splitter.h"
#include "tests/catch.h"
#include "tests/engine/text/small_vocabulary.h"

namespace outrider::test {
namespace {

using engine::Metadata;
using engine::Tokenizer;
using Tokens = std::vector<TokenId>;
using Strings = std::vector<std::string>;
namespace keys = engine::tokenizer_keys;

Strings words(const std::string& pre, const std::string& text) {
  const auto views = engine::Splitter(engine::read_recipe(small_vocabulary(pre)).split_patterns).split(text);
  return {views.begin(), views.end()};
}

std::string repeated(const std::string& unit, size_t num_bytes) {
  std::string text;
  while (text.size() < num_bytes) text += unit;
  return text;
}

Metadata small_sentencepiece() {
  Metadata metadata;
  metadata.set(keys::kModel, std::string("llama"));
  metadata.set(keys::kTokens, Strings{"<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab", "▁ab"});
  metadata.set(keys::kTokenTypes, std::vector<int64_t>{2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 1});
  metadata.set(keys::kScores, std::vector<float>{0, 0, 0, 0, 0, -9, -9, -9, -2, -1, -3});
  metadata.set(keys::kBos, int64_t{1});
  return metadata;
}

void check_refused(Metadata metadata, const char* key, Metadata::Value value, const std::string& cause) {
  metadata.set(key, std::move(value));
  CHECK_THROWS_AS(Tokenizer(metadata), engine::ModelError);
  CHECK_THROWS_WITH(Tokenizer(metadata), ContainsSubstring(cause));
}

TEST_CASE("merges apply by rank, then from the left") {
  const Tokenizer tokenizer(small_vocabulary());
  CHECK(tokenizer.encode("").empty());
  CHECK(tokenizer.encode("abc") == Tokens{'a', kBc});
  CHECK(tokenizer.encode("aaaaaaa") == Tokens{kAaaa, kAa, 'a'});
  CHECK(tokenizer.encode("b a aa") == Tokens{'b', kSpaceA, ' ', kAa});
}

TEST_CASE("only some families take a whole word without merging") {
  CHECK(Tokenizer(small_vocabulary("qwen2")).encode("cab") == Tokens{'c', kAb});
  CHECK(Tokenizer(small_vocabulary("llama-bpe")).encode("cab") == Tokens{kCab});
}

TEST_CASE("each family splits words in its own way") {
  const std::string text = "I'M aB  1234!\n/";
  CHECK(words("gpt-2", text) == Strings{"I", "'", "M", " aB", " ", " 1234", "!", "\n", "/"});
  CHECK(words("smollm", text) == Strings{"I", "'", "M", " aB", "  ", "1", "2", "3", "4", "!", "\n", "/"});
  CHECK(words("qwen2", text) == Strings{"I", "'M", " aB", " ", " ", "1", "2", "3", "4", "!\n", "/"});
  CHECK(words("llama-bpe", text) == Strings{"I", "'M", " aB", " ", " ", "123", "4", "!\n", "/"});
  CHECK(words("gpt-4o", text) == Strings{"I'M", " a", "B", " ", " ", "123", "4", "!\n/"});
  CHECK(words("tekken", text) == Strings{"I", "'M", " a", "B", " ", " ", "1", "2", "3", "4", "!\n/"});
  CHECK(words("qwen2", "x\u0301y") == Strings{"x", "\u0301y"});
  CHECK(words("qwen35", "x\u0301y") == Strings{"x\u0301y"});
  CHECK(words("gpt-2", "!\u180e!") == Strings{"!\u180e!"});
}

TEST_CASE("Qwen's text is normalised, and Llama's is not") {
  CHECK(Tokenizer(small_vocabulary("qwen35")).encode("e\u0301") == Tokens{0xC3, 0xA9});
  CHECK(Tokenizer(small_vocabulary("llama-bpe")).encode("e\u0301") == Tokens{'e', 0xCC, 0x81});
  CHECK(engine::to_nfc("q\u0301\u0323 \u212b \u0958") == "q\u0323\u0301 \u00c5 \u0915\u093c");
  CHECK(engine::to_nfc("\u1112\u1161\u11ab \uac00\u11a7") == "\ud55c \uac00\u11a7");
}

TEST_CASE("control tokens are parsed on request, and user-defined ones always") {
  const Tokenizer tokenizer(small_vocabulary());
  CHECK(tokenizer.encode("<<s>a<think>") == Tokens{'<', kBos, 'a', kThink});
  CHECK(tokenizer.encode("<s><think>", {.parse_special = false}) == Tokens{'<', 's', '>', kThink});
  CHECK(tokenizer.is_control(kBos));
  CHECK_FALSE(tokenizer.is_control(kThink));
  CHECK(tokenizer.decode(Tokens{kBos, kSpaceA, kPad, kThink}) == "<s> a<think>");
}

TEST_CASE("a control token that overlaps a literal range stays text") {
  const Tokenizer tokenizer(small_vocabulary());
  const auto encode = [&](size_t begin, size_t end) {
    const std::vector<engine::ByteRange> ranges{{begin, end}};
    return tokenizer.encode("<s><s><s>", {.literal_ranges = ranges});
  };
  CHECK(encode(3, 6) == Tokens{kBos, '<', 's', '>', kBos});
  CHECK(encode(5, 6) == Tokens{kBos, '<', 's', '>', kBos});
  CHECK(encode(2, 4) == Tokens{'<', 's', '>', '<', 's', '>', kBos});
}

TEST_CASE("BOS and EOS follow the family unless a key says otherwise") {
  CHECK(Tokenizer(small_vocabulary("qwen2")).encode("b", {.add_special = true}) == Tokens{'b'});
  Metadata metadata = small_vocabulary("llama-bpe");
  CHECK(Tokenizer(metadata).encode("b", {.add_special = true}) == Tokens{kBos, 'b'});
  metadata.set(keys::kAddBos, false);
  metadata.set(keys::kAddEos, true);
  CHECK(Tokenizer(metadata).encode("b", {.add_special = true}) == Tokens{'b', kEnd});
}

TEST_CASE("end tokens are known by id and by spelling") {
  Metadata metadata = small_vocabulary();
  CHECK(Tokenizer(metadata).end_tokens() == Tokens{kEnd, kEndOfText});
  CHECK(Tokenizer(metadata).is_control(kEndOfText));
  metadata.set(keys::kEot, int64_t{kStart});
  metadata.set(keys::kEndTokens, std::vector<int64_t>{kBos, kEnd});
  metadata.set(keys::kEom, int64_t{0xFFFFFFFF});
  CHECK(Tokenizer(metadata).end_tokens() == Tokens{kBos, kStart, kEnd, kEndOfText});

  Strings tokens = *metadata.texts(keys::kTokens);
  metadata = small_vocabulary();
  tokens[kStart] = "<|end|>";
  metadata.set(keys::kTokens, tokens);
  CHECK(Tokenizer(metadata).end_tokens() == Tokens{kStart, kEnd, kEndOfText});
  tokens[kBos] = "<|channel|>";
  metadata.set(keys::kTokens, tokens);
  CHECK(Tokenizer(metadata).end_tokens() == Tokens{kEnd, kEndOfText});
}

TEST_CASE("SentencePiece joins by score, and falls back to bytes and then to the unknown token") {
  const Tokenizer tokenizer(small_sentencepiece());
  CHECK(tokenizer.encode("ab a", {.add_special = true}) == Tokens{1, 10, 8});
  CHECK(tokenizer.encode("aé世界b") == Tokens{8, 3, 4, 0, 7});
  CHECK(tokenizer.encode(" b</s>a") == Tokens{5, 5, 7, 2, 8});
  CHECK(tokenizer.decode(Tokens{10, 8, 3, 4}) == "ab aé");
  CHECK(tokenizer.piece(10) == " ab");
  CHECK(tokenizer.end_tokens() == Tokens{2});
}

TEST_CASE("any bytes survive a round trip") {
  const Tokenizer tokenizer(small_vocabulary("llama-bpe"));
  std::mt19937 random(1);
  for (int i = 0; i < 500; ++i) {
    std::string bytes(random() % 40, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    REQUIRE(tokenizer.decode(tokenizer.encode(bytes)) == bytes);
  }
}

// Quadratic work here would take hours.
TEST_CASE("a megabyte of one character is tokenized") {
  constexpr size_t kNumBytes = size_t{1} << 20U;
  for (const char* pre : {"qwen35", "gpt-4o"}) {
    const Tokenizer tokenizer(small_vocabulary(pre));
    CHECK(tokenizer.encode(repeated("a", kNumBytes)).size() == kNumBytes / 4);
    for (const char* unit : {"A", " ", "\n", "7", "<", "\u0301\u0323", "\xFF"}) {
      CHECK(tokenizer.encode(repeated(unit, kNumBytes)).size() == kNumBytes);
    }
  }
  CHECK(Tokenizer(small_sentencepiece()).encode(repeated("ab", kNumBytes)).size() == kNumBytes / 2);
}

TEST_CASE("a split pattern that backtracks without end is stopped") {
  CHECK_THROWS_WITH(engine::Splitter({"(a+)+[bc]"}).split(repeated("a", 64)),
                    ContainsSubstring("split pattern failed"));
}

TEST_CASE("metadata that lies is refused with its cause") {
  const Metadata bpe = small_vocabulary();
  CHECK_THROWS_WITH(Tokenizer(Metadata()), ContainsSubstring("there is no tokenizer"));
  check_refused(bpe, keys::kModel, std::string("rwkv"), "rwkv");
  check_refused(bpe, keys::kPre, std::string("qwen9"), "qwen9");
  check_refused(bpe, keys::kTokens, Strings{}, "missing or empty");
  check_refused(bpe, keys::kTokens, int64_t{5}, "tokenizer.ggml.tokens");
  check_refused(bpe, keys::kTokenTypes, std::vector<int64_t>{1}, "1 entries for 269 tokens");
  check_refused(bpe, keys::kTokenTypes, std::vector<int64_t>(269, 7), "unknown type 7");
  check_refused(bpe, keys::kTokenTypes, std::vector<int64_t>(269, 6), "not spelled <0xHH>");
  check_refused(bpe, keys::kMerges, Strings{"aa"}, "is not a pair");
  check_refused(bpe, keys::kMerges, Strings{"x y"}, "does not exist");
  check_refused(bpe, keys::kEos, int64_t{269}, "eos_token_id names token 269");
  check_refused(bpe, keys::kBos, int64_t{-2}, "bos_token_id names token -2");
  check_refused(bpe, keys::kSplitPatterns, Strings{"(a"}, "is not valid");
  check_refused(small_sentencepiece(), keys::kScores, std::vector<float>{0}, "1 entries for 11 tokens");
  check_refused(small_sentencepiece(), keys::kScores, std::vector<float>(11, NAN), "not a number");
}

}  // namespace
}  // namespace outrider::test
