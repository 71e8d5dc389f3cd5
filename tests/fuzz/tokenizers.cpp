// Input: a text, tokenizer.json, tokenizer_config.json and tokenizer.model, any of which may be left empty.
#include "engine/formats/hf_tokenizer.h"
#include "engine/text/text_stream.h"
#include "tests/engine/text/small_vocabulary.h"
#include "tests/fuzz/model_checks.h"
#include "tests/temp_folder.h"

namespace outrider::fuzz {
namespace {

void try_text(const std::string& text) {
  static const engine::Tokenizer tokenizer(test::small_vocabulary("llama-bpe"));  // which does not normalise
  require(tokenizer.decode(tokenizer.encode(text)) == text, "a text survives tokenizing");
  const std::vector<std::string> stops = {text.substr(text.size() / 2, 3)};
  engine::TextStream whole(stops);
  engine::TextStream in_bytes(stops);
  std::string expected = whole.push(text);
  expected += whole.finish();
  std::string joined;
  for (const char& byte : text) joined += in_bytes.push({&byte, 1});
  require(joined + in_bytes.finish() == expected && engine::is_valid_utf8(expected), "cuts do not change a stream");
}

}  // namespace

void try_input(std::string_view input) {
  const auto parts = split<4>(input);
  try_text(parts[0]);
  const test::TempFolder folder;
  folder.write("config.json", "{}");
  constexpr std::array kNames = {"tokenizer.json", "tokenizer_config.json", "tokenizer.model"};
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (!parts[i + 1].empty()) folder.write(kNames[i], parts[i + 1]);
  }
  try_model_step([&] {
    engine::Metadata metadata;
    engine::add_hf_tokenizer(folder.path(), /*vocab_size=*/300, metadata);
    use_tokenizer(metadata, parts[0]);
  });
}

}  // namespace outrider::fuzz
