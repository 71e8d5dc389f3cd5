#include "engine/formats/model_file.h"

#include "engine/formats/gguf_model.h"

namespace outrider::engine {

std::unique_ptr<ModelFile> open_model_file(const std::filesystem::path& path) { return open_gguf_model(path); }

}  // namespace outrider::engine
