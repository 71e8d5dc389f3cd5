// A model in one GGUF file, or split over several.
#pragma once

#include <filesystem>
#include <memory>

#include "engine/formats/model_file.h"

namespace outrider::engine {

// For a split model, `path` is the first part and the others lie beside it. Throws ModelError.
std::unique_ptr<ModelFile> open_gguf_model(const std::filesystem::path& path);

}  // namespace outrider::engine
