#include "engine/quantize/portable_keys.h"

#include <algorithm>
#include <unordered_map>

#include "engine/formats/gguf_header.h"
#include "engine/formats/tokenizer_keys.h"
#include "engine/text/recipe.h"

namespace outrider::engine {
namespace {

// Metadata has widened them, and llama.cpp insists on each key's own width.
EncodedKeys stored_keys(const std::filesystem::path& path) {
  const InputFile file(path);
  EncodedKeys keys;
  for (const GgufKey& key : read_gguf_header(file).keys) {
    if (key.name.starts_with("split.") || key.name == "general.alignment") continue;
    keys[key.name] = file.read(key.offset, key.num_bytes);
  }
  return keys;
}

// Published tokenizers write a class of one item without its brackets.
std::vector<std::string> plainly_spelled(std::vector<std::string> patterns) {
  const std::string bracketed = R"([\p{L}]+)";
  for (std::string& pattern : patterns) {
    if (const size_t at = pattern.find(bracketed); at != std::string::npos) {
      pattern.replace(at, bracketed.size(), R"(\p{L}+)");
    }
  }
  return patterns;
}

// The name that stands for this way of cutting text into words.
std::optional<std::string> pre_tokenizer_name(const Recipe& recipe) {
  for (const char* name : {"gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "smaug-bpe", "gpt-4o", "tekken"}) {
    Metadata named;
    named.set(tokenizer_keys::kModel, std::string("gpt2"));
    named.set(tokenizer_keys::kPre, std::string(name));
    const Recipe known = read_recipe(named);
    if (plainly_spelled(known.split_patterns) == plainly_spelled(recipe.split_patterns) &&
        known.whole_words == recipe.whole_words) {
      return name;
    }
  }
  return std::nullopt;
}

// SentencePiece makes the merge with the best-scored result first, so earlier merges get higher scores.
std::vector<float> scores_of_merges(const std::vector<std::string>& tokens, const std::vector<std::string>& merges) {
  std::unordered_map<std::string, size_t> ranks;
  for (size_t rank = 0; rank < merges.size(); ++rank) {
    std::string merged = merges[rank];
    if (const size_t space = merged.find(' ', 1); space != std::string::npos) merged.erase(space, 1);
    ranks.emplace(std::move(merged), rank);
  }
  std::vector<float> scores;
  scores.reserve(tokens.size());
  for (const std::string& token : tokens) {
    const auto found = ranks.find(token);
    scores.push_back(-static_cast<float>(found != ranks.end() ? found->second : merges.size()));
  }
  return scores;
}

void add_tokenizer_keys(Metadata& metadata, std::vector<std::string>& warnings) {
  namespace names = tokenizer_keys;
  const std::optional<std::string> model = metadata.text(names::kModel);
  if (const auto end = metadata.integer(names::kEos); end && model == "bert") metadata.set(names::kSep, *end);
  if (model != "gpt2" && model != "llama") return;
  const Recipe recipe = read_recipe(metadata);
  metadata.set(names::kAddBos, recipe.add_bos);
  if (!recipe.byte_level) {
    const auto* merges = metadata.texts(names::kMerges);
    if (merges == nullptr) return;
    metadata.set(names::kScores, scores_of_merges(*metadata.texts(names::kTokens), *merges));
    // It has a kind of its own, which goes by the merges.
    if (metadata.text("general.architecture") == "gemma4") metadata.set(names::kModel, std::string("gemma4"));
  } else if (const std::optional<std::string> name = pre_tokenizer_name(recipe)) {
    metadata.set(names::kPre, *name);
  } else {
    warnings.emplace_back("llama.cpp has no name for this pre-tokenizer, so it will cut text into other tokens");
  }
}

void add_hybrid_keys(Metadata& metadata, const std::string& architecture) {
  // Pairs are dealt in turn to an image's three axes. In text all three have the same position.
  const int64_t num_pairs = metadata.integer(architecture + ".rope.dimension_count").value_or(0) / 2;
  metadata.set(architecture + ".rope.dimension_sections",
               std::vector<int64_t>{(num_pairs + 2) / 3, (num_pairs + 1) / 3, num_pairs / 3, 0});
  const std::string key = architecture + ".attention.recurrent_layers";
  if (const std::vector<int64_t>* given = metadata.integers(key)) {
    std::vector<int64_t> is_recurrent = *given;  // it must cover an MTP head as well
    is_recurrent.resize(metadata.integer(architecture + ".block_count").value_or(0));
    // Older releases read only this.
    metadata.set(architecture + ".full_attention_interval",
                 int64_t{std::ranges::find(is_recurrent, 0) - is_recurrent.begin() + 1});
    metadata.set(key, std::move(is_recurrent));
  }
}

}  // namespace

PortableKeys portable_keys(const ModelFile& file) {
  if (!std::filesystem::is_directory(file.path())) return {stored_keys(file.path())};
  PortableKeys result;
  Metadata metadata = file.metadata();
  add_tokenizer_keys(metadata, result.warnings);
  const std::string architecture = metadata.text("general.architecture").value_or("");
  if (architecture.starts_with("qwen35")) add_hybrid_keys(metadata, architecture);
  if (const TensorInfo* types = file.find_tensor("token_types.weight")) {
    metadata.set("tokenizer.ggml.token_type_count", types->dims.size() > 1 ? types->dims[1] : 1);
  }
  for (const auto& [name, value] : metadata.values()) result.keys[name] = encode_gguf_value(value);
  return result;
}

}  // namespace outrider::engine
