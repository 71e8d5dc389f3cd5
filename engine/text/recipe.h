// How a model prepares text for its vocabulary.
#pragma once

#include <string>
#include <vector>

#include "engine/formats/metadata.h"

namespace outrider::engine {

// A run is the text between two added tokens, or between one and an end of the text.
enum class SpacePrefix {
  kNone,
  kEveryRun,           // as SentencePiece does
  kEveryRunIfMissing,  // unless it begins with a space
  kTextIfMissing,      // only a run that begins the text
};

enum class Algorithm { kMerges, kWordPiece, kUnigram };

struct Recipe {
  Algorithm algorithm = Algorithm::kMerges;  // the other two cut words in their own ways
  bool byte_level = false;                   // merges start from bytes; otherwise from characters, as in SentencePiece
  std::vector<std::string> split_patterns;
  bool nfc = false;
  bool whole_words = false;         // a word that is itself a token is not built from merges
  bool whole_newline_runs = false;  // the same for words of newlines alone
  bool has_dummy_scores = false;    // so the list of merges ranks the pairs
  SpacePrefix space_prefix = SpacePrefix::kNone;
  bool add_bos = false;
  bool add_eos = false;
};

// Throws ModelError for a tokenizer of an unknown kind.
[[nodiscard]] Recipe read_recipe(const Metadata& metadata);

}  // namespace outrider::engine
