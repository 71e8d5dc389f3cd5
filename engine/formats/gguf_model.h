// A model in one GGUF file, or split over several.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "engine/formats/model_file.h"

namespace outrider::engine {

// Such as "-00002-of-00003.gguf" for index 1. There are at most 99999 parts.
std::string gguf_part_suffix(int64_t index, int64_t num_parts);

// For a split model, `path` is the first part and the others lie beside it. Throws ModelError.
std::unique_ptr<ModelFile> open_gguf_model(const std::filesystem::path& path);

}  // namespace outrider::engine
