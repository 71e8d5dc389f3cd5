// A Hugging Face folder's tokenizer and chat template, as the keys that a GGUF file would hold.
#pragma once

#include <filesystem>

#include "engine/formats/metadata.h"

namespace outrider::engine {

// Sets the tokenizer.* keys from tokenizer.json (or else tokenizer.model), tokenizer_config.json, config.json,
// generation_config.json and the chat templates' files, padding the vocabulary to `vocab_size`. What GGUF's keys cannot
// say goes under tokenizer.outrider.*; tokenizer_keys.h lists them. Throws ModelError.
void add_hf_tokenizer(const std::filesystem::path& folder, int vocab_size, Metadata& metadata);

}  // namespace outrider::engine
