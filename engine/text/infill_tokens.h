// The tokens with which a code model is asked to fill in the middle of a file.
#pragma once

#include <optional>

#include "engine/formats/metadata.h"
#include "kernels/dtype.h"

namespace outrider::engine {

class Vocabulary;

struct InfillTokens {
  std::optional<TokenId> prefix;
  std::optional<TokenId> suffix;
  std::optional<TokenId> middle;
  std::optional<TokenId> repository;  // these two put other files before the one that is filled in
  std::optional<TokenId> file_separator;
};

// By id where the metadata gives one, and otherwise by spelling.
[[nodiscard]] InfillTokens find_infill_tokens(const Metadata& metadata, const Vocabulary& vocabulary);

}  // namespace outrider::engine
