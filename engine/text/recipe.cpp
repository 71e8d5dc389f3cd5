#include "engine/text/recipe.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "engine/formats/printable.h"
#include "engine/formats/tokenizer_keys.h"

namespace outrider::engine {
namespace {

namespace keys = tokenizer_keys;

// The patterns below are those of each family's tokenizer.json, put together from the rules that they share.
constexpr const char* kContraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr const char* kWordLead = R"([^\r\n\p{L}\p{N}]?)";
constexpr const char* kWhitespace = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kOneDigit = R"(\p{N})";
constexpr const char* kThreeDigits = R"(\p{N}{1,3})";

std::string plain_words_pattern(const std::string& letters, const std::string& number) {
  return std::string(kContraction) + "|" + kWordLead + "[" + letters + "]+|" + number + R"(| ?[^\s)" + letters +
         R"(\p{N}]+[\r\n]*|)" + kWhitespace;
}

// Words also end where lower case turns to upper.
std::string cased_words_pattern(const std::string& suffix, const std::string& number) {
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  return kWordLead + upper + "*" + lower + "+" + suffix + "|" + kWordLead + upper + "+" + lower + "*" + suffix + "|" +
         number + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|)" + kWhitespace;
}

Recipe named_recipe(const std::string& name) {
  const auto is = [&](std::initializer_list<std::string_view> names) { return std::ranges::count(names, name) > 0; };
  const std::string letters = R"(\p{L})";
  if (is({"qwen2", "deepseek-r1-qwen"}))
    return {.split_patterns = {plain_words_pattern(letters, kOneDigit)}, .nfc = true};
  if (is({"qwen35"})) return {.split_patterns = {plain_words_pattern(letters + R"(\p{M})", kOneDigit)}, .nfc = true};
  if (is({"llama-bpe", "llama3", "llama-v3"})) {
    return {.split_patterns = {plain_words_pattern(letters, kThreeDigits)}, .whole_words = true, .add_bos = true};
  }
  if (is({"smaug-bpe", "dbrx"})) return {.split_patterns = {plain_words_pattern(letters, kThreeDigits)}};
  if (is({"gpt-2", "phi-2", "roberta-bpe", "jina-v1-en", "jina-v2-code", "jina-v2-de", "jina-v2-es"}))
    return {.split_patterns = {kGpt2SplitPattern}};
  if (is({"smollm", "starcoder", "refact"})) return {.split_patterns = {kOneDigit, kGpt2SplitPattern}};
  if (is({"gpt-4o", "llama4"})) {
    return {.split_patterns = {cased_words_pattern(std::string(kContraction) + "?", kThreeDigits)},
            .whole_words = true};
  }
  if (is({"tekken"}))
    return {.split_patterns = {cased_words_pattern("", kOneDigit)}, .whole_words = true, .add_bos = true};
  throw ModelError("the pre-tokenizer " + printable(name) + " (" + keys::kPre + ") is not supported");
}

Recipe byte_level_recipe(const Metadata& metadata) {
  Recipe recipe;
  if (metadata.texts(keys::kSplitPatterns) == nullptr) {
    const std::optional<std::string> name = metadata.text(keys::kPre);
    if (!name)
      throw ModelError(std::string(keys::kPre) + " is missing; convert the model again with a current converter");
    recipe = named_recipe(*name);
  }
  recipe.byte_level = true;
  return recipe;
}

Recipe usual_recipe(const std::string& model, const Metadata& metadata) {
  if (model == "gpt2") return byte_level_recipe(metadata);
  if (model == "llama") return {.add_bos = true};
  if (model == "gemma4") {
    return {.split_patterns = {R"([^\n]+|\n+)"}, .whole_newline_runs = true, .has_dummy_scores = true, .add_bos = true};
  }
  if (model == "bert") return {.algorithm = Algorithm::kWordPiece};
  if (model == "t5") return {.algorithm = Algorithm::kUnigram, .add_eos = true};
  throw ModelError("the tokenizer " + printable(model) + " (" + keys::kModel +
                   ") is not supported; gpt2, llama, gemma4, bert and t5 are");
}

SpacePrefix read_space_prefix(const Metadata& metadata, bool by_default) {
  if (!metadata.boolean(keys::kAddSpacePrefix).value_or(by_default)) return SpacePrefix::kNone;
  const std::optional<std::string> scheme = metadata.text(keys::kPrependScheme);
  if (!scheme) return SpacePrefix::kEveryRun;
  if (*scheme == "always") return SpacePrefix::kEveryRunIfMissing;
  if (*scheme == "first") return SpacePrefix::kTextIfMissing;
  throw ModelError("the tokenizer's prepend scheme " + printable(*scheme) + " is not supported");
}

}  // namespace

Recipe read_recipe(const Metadata& metadata) {
  const std::optional<std::string> model = metadata.text(keys::kModel);
  if (!model) throw ModelError(std::string("there is no tokenizer: ") + keys::kModel + " is missing");
  Recipe recipe = usual_recipe(*model, metadata);
  if (const auto* patterns = metadata.texts(keys::kSplitPatterns)) recipe.split_patterns = *patterns;
  recipe.nfc = metadata.boolean(keys::kNfc).value_or(recipe.nfc);
  recipe.whole_words = metadata.boolean(keys::kWholeWords).value_or(recipe.whole_words);
  recipe.space_prefix = read_space_prefix(metadata, /*by_default=*/!recipe.byte_level && *model != "gemma4");
  // Gemma needs its BOS, though early files say otherwise.
  if (*model != "gemma4") recipe.add_bos = metadata.boolean(keys::kAddBos).value_or(recipe.add_bos);
  recipe.add_eos = metadata.boolean(keys::kAddEos).value_or(recipe.add_eos);
  // Converters have written these flags in several ways for BERT, which always has [CLS] and [SEP].
  if (recipe.algorithm == Algorithm::kWordPiece) recipe.add_bos = recipe.add_eos = true;
  return recipe;
}

}  // namespace outrider::engine
