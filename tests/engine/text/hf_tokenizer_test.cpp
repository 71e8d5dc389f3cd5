// What the files around tokenizer.json add. tests/oracle/test_tokenizers.py compares the tokenizers themselves.
#include "engine/formats/hf_tokenizer.h"

#include "engine/formats/tokenizer_keys.h"
#include "engine/text/tokenizer.h"
#include "tests/catch.h"
#include "tests/temp_folder.h"

namespace outrider::engine {
namespace {

using Tokens = std::vector<TokenId>;

constexpr const char* kTokenizerJson = R"({
  "added_tokens": [{"id": 3, "content": "<a>", "special": true}, {"id": 4, "content": "<b>", "special": true},
                   {"id": 5, "content": "<c>", "special": false}, {"id": 9, "content": "<image>", "special": true}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
  "model": {"type": "BPE", "vocab": {"x": 0, "y": 1, "xy": 2}, "merges": ["x y"]}})";

struct Folder : test::TempFolder {
  Folder() { write("tokenizer.json", kTokenizerJson); }

  [[nodiscard]] Metadata read(int vocab_size = 8) const {
    Metadata metadata;
    add_hf_tokenizer(path(), vocab_size, metadata);
    return metadata;
  }

  void change(const std::string& part, const std::string& replacement) const {
    std::string json = kTokenizerJson;
    write("tokenizer.json", json.replace(json.find(part), part.size(), replacement));
  }
};

TEST_CASE_METHOD(Folder, "a folder's vocabulary is padded to the model's") {
  const Metadata metadata = read();
  CHECK(*metadata.texts(tokenizer_keys::kTokens) ==
        std::vector<std::string>{"x", "y", "xy", "<a>", "<b>", "<c>", "[PAD6]", "[PAD7]"});
  CHECK(*metadata.integers(tokenizer_keys::kTokenTypes) == std::vector<int64_t>{1, 1, 1, 3, 3, 4, 5, 5});
  CHECK(Tokenizer(metadata).encode("yxy<b>", {.add_special = true}) == Tokens{1, 2, 4});
}

TEST_CASE_METHOD(Folder, "a folder's end tokens come from all of its configurations") {
  write("tokenizer_config.json",
        "\xEF\xBB\xBF"
        R"({"eos_token": {"content": "<b>"}, "bos_token": "<a>", "add_bos_token": true})");
  write("generation_config.json", R"({"eos_token_id": [3, 4]})");
  write("config.json", R"({"eos_token_id": 50256, "text_config": {"eos_token_id": 5}})");
  const Tokenizer tokenizer(read());
  CHECK(tokenizer.eos() == 4);
  CHECK(tokenizer.end_tokens() == Tokens{3, 4, 5});
  CHECK(tokenizer.encode("x", {.add_special = true}) == Tokens{3, 0});
}

TEST_CASE_METHOD(Folder, "chat_template.jinja comes before the configuration's template") {
  CHECK_FALSE(read().text("tokenizer.chat_template"));
  write("chat_template.json", R"({"chat_template": "of the processor"})");
  CHECK(read().text("tokenizer.chat_template") == "of the processor");
  write("tokenizer_config.json",
        R"({"chat_template": [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]})");
  CHECK(read().text("tokenizer.chat_template") == "A");
  CHECK(read().text("tokenizer.chat_template.tool_use") == "B");
  write("chat_template.jinja",
        "\xEF\xBB\xBF"
        "C");
  CHECK(read().text("tokenizer.chat_template") == "C");
  std::filesystem::create_directory(path() / "additional_chat_templates");
  write("additional_chat_templates/tool_use.jinja", "D");
  CHECK(read().text("tokenizer.chat_template.tool_use") == "D");
}

TEST_CASE_METHOD(Folder, "JSON as Python writes it is read, and a mistake in it is located") {
  write("tokenizer_config.json", R"({"limits": [NaN, -Infinity, Infinity], "chat_template": "\"NaN\" Infinity"})");
  CHECK(read().text("tokenizer.chat_template") == R"("NaN" Infinity)");
  write("generation_config.json", R"({"eos_token_id": NaN})");
  CHECK_THROWS_WITH(read(), ContainsSubstring("eos_token_id must be a number"));
  write("generation_config.json", "{\n  \"eos_token_id\": 1,\n}");
  CHECK_THROWS_WITH(read(), ContainsSubstring("invalid JSON at line 3, column 1") && ContainsSubstring("'}'"));
}

TEST_CASE_METHOD(Folder, "a tokenizer that cannot be followed is refused, with its file and the cause") {
  const auto check_refused = [&](const std::string& file, const std::string& cause, int vocab_size = 8) {
    CHECK_THROWS_AS(read(vocab_size), ModelError);
    CHECK_THROWS_WITH(read(vocab_size), ContainsSubstring(file) && ContainsSubstring(cause));
  };
  check_refused("tokenizer.json", "vocab_size is 2", 2);
  change("NFC", "Lowercase");
  check_refused("tokenizer.json", "Lowercase");
  change("ByteLevel", "Whitespace");
  check_refused("tokenizer.json", "Whitespace");
  change("BPE", "WordLevel");
  check_refused("tokenizer.json", "WordLevel");
  change(R"("y": 1)", R"("y": "one")");
  check_refused("tokenizer.json", "must be number");
  for (const std::string id : {"2e31", "-2e31", "1.5"}) {
    change(R"("y": 1)", R"("y": )" + id);
    check_refused("tokenizer.json", "must be a whole number");
  }
  change("]}}", "");
  check_refused("tokenizer.json", "invalid JSON");

  write("tokenizer.json", kTokenizerJson);
  write("tokenizer_config.json", R"({"eos_token": "<z>"})");
  check_refused("tokenizer_config.json", "<z>");

  std::filesystem::remove(path() / "tokenizer.json");
  check_refused("tokenizer.json", "neither");
  write("tokenizer.model",
        "\x0A\x7F"
        "abc");
  check_refused("tokenizer.model", "cut off");
}

}  // namespace
}  // namespace outrider::engine
