// The WordPiece and Unigram models of a tokenizer.json, with the steps that prepare text for them.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "engine/formats/metadata.h"

namespace outrider::engine {

// "BPE", "WordPiece" and so on. Older files leave it to be told from the model's fields.
std::string hf_tokenizer_type(const nlohmann::json& tokenizer);

// Each sets the keys of its kind, and returns the spellings by id, as a GGUF file has them. Ids are below `vocab_size`.
// They throw ModelError and nlohmann::json::exception.
std::vector<std::string> read_hf_word_piece(const nlohmann::json& tokenizer, int vocab_size, Metadata& metadata);
std::vector<std::string> read_hf_unigram(const nlohmann::json& tokenizer, int vocab_size, Metadata& metadata);

}  // namespace outrider::engine
