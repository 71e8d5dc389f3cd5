#include "engine/text/infill_tokens.h"

#include <initializer_list>
#include <string>

#include "engine/text/vocabulary.h"

namespace outrider::engine {

InfillTokens find_infill_tokens(const Metadata& metadata, const Vocabulary& vocabulary) {
  using Names = std::initializer_list<const char*>;
  const auto find = [&](Names keys, Names spellings) -> std::optional<TokenId> {
    for (const char* key : keys) {
      const std::optional<int64_t> id = metadata.integer("tokenizer.ggml." + std::string(key) + "_token_id");
      if (id && *id >= 0 && *id < vocabulary.size()) return static_cast<TokenId>(*id);
    }
    for (const char* spelling : spellings) {
      if (const TokenId token = vocabulary.find(spelling); token != kNoToken) return token;
    }
    return std::nullopt;
  };
  return {
      .prefix = find({"fim_pre", "prefix"}, {"<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>",
                                             " <PRE>", "<PRE>", "<|code_prefix|>"}),
      .suffix = find({"fim_suf", "suffix"}, {"<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>",
                                             " <SUF>", "<SUF>", "<|code_suffix|>"}),
      .middle = find({"fim_mid", "middle"}, {"<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>",
                                             " <MID>", "<MID>", "<|code_middle|>"}),
      .repository = find({"fim_rep"}, {"<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>"}),
      .file_separator = find({"fim_sep"}, {"<|file_sep|>"}),
  };
}

}  // namespace outrider::engine
