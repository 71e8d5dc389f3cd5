#include "engine/adapters/adapter_file.h"

#include <cmath>

#include "engine/concat.h"
#include "engine/formats/gguf_model.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

void require_text(const Metadata& metadata, const char* key, const std::string& expected, const char* meaning) {
  const std::optional<std::string> found = metadata.text(key);
  if (found == expected) return;
  throw ModelError(concat("key ", key, " is ", found ? printable(*found) : "missing", " rather than ",
                          printable(expected), ", so this is ", meaning));
}

AdapterFile open_gguf_adapter(const std::filesystem::path& path, const ModelDescription& model) {
  AdapterFile adapter{open_gguf_model(path)};
  const Metadata& metadata = adapter.contents->metadata();
  require_text(metadata, "general.type", "adapter", "not an adapter");
  require_text(metadata, "adapter.type", "lora", "not a LoRA adapter");
  require_text(metadata, "general.architecture", model.architecture, "another model's adapter");
  if (metadata.find("adapter.alora.invocation_tokens") != nullptr) {
    throw ModelError("key adapter.alora.invocation_tokens marks an activated LoRA, which is not supported");
  }
  const double alpha = metadata.number("adapter.lora.alpha").value_or(0);
  if (!std::isfinite(alpha)) throw ModelError("key adapter.lora.alpha is not a finite number");
  for (const TensorInfo& tensor : adapter.contents->tensors()) {
    if (alpha != 0) adapter.alphas[tensor.name.substr(0, tensor.name.rfind('.'))] = alpha;
  }
  return adapter;
}

}  // namespace

double AdapterFile::factor(const std::string& target, int rank) const {
  const auto alpha = alphas.find(target);
  return alpha == alphas.end() ? 1 : alpha->second / (is_rank_stabilized ? std::sqrt(rank) : rank);
}

AdapterFile open_adapter(const std::filesystem::path& path, const ModelDescription& model) {
  if (path.extension() == ".safetensors") {
    throw ModelError("give the folder that holds this file and its adapter_config.json");
  }
  std::error_code ignored;  // opening the file reports it
  return std::filesystem::is_directory(path, ignored) ? open_peft_folder(path, model) : open_gguf_adapter(path, model);
}

}  // namespace outrider::engine
