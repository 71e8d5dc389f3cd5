// Hugging Face folders of BERT-family encoders, and what sentence-transformers adds to a folder of any family.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <string_view>

#include "engine/formats/model_file.h"

namespace outrider::engine {

inline constexpr std::array<std::string_view, 4> kEncoderModelTypes{"bert", "roberta", "xlm-roberta", "camembert"};

// By its config.json, which is checked if it is an encoder's. Throws ModelError.
bool is_hf_encoder(const std::filesystem::path& folder);

// Unlike a GGUF conversion, it keeps the pooler of a BERT classifier, as `cls`. Throws ModelError.
std::unique_ptr<ModelFile> open_hf_encoder(const std::filesystem::path& folder);

// Sets the architecture's pooling_type from modules.json, and returns whether the folder has a pooling module. Throws
// ModelError for a module that would change the vectors and is not implemented.
bool add_hf_pooling(const std::filesystem::path& folder, Metadata& metadata);

}  // namespace outrider::engine
