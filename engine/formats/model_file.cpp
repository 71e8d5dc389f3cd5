#include "engine/formats/model_file.h"

#include <utility>

#include "engine/formats/gguf_model.h"
#include "engine/formats/hf_config.h"
#include "engine/formats/hf_encoder.h"
#include "engine/formats/hf_tensors.h"
#include "engine/formats/hf_tokenizer.h"

namespace outrider::engine {
namespace {

std::unique_ptr<ModelFile> open_hf_folder(const std::filesystem::path& folder) {
  const std::filesystem::path config_path = folder / "config.json";
  std::error_code error;
  if (!std::filesystem::exists(config_path, error) && !error) {
    throw ModelError("the folder has no config.json; give a GGUF file or a Hugging Face model's folder");
  }
  if (is_hf_encoder(folder)) return open_hf_encoder(folder);
  HfConfig config = in_member(config_path, [&] { return read_hf_config(config_path); });
  const StoredTensors stored = read_safetensors_folder(folder);
  declare_mtp_head(stored, config);
  add_hf_tokenizer(folder, config.vocab_size, config.metadata);
  if (add_hf_pooling(folder, config.metadata)) config.needs_own_head = false;  // embedding models come without one
  auto model = std::make_unique<IndexedModel>(folder, std::move(config.metadata));
  add_hf_tensors(config, stored, *model);
  return model;
}

}  // namespace

// Saved slots know their model by these pieces, so with others they would all be refused.
std::string sample_ranges(size_t num_bytes, const std::function<std::string(size_t offset, size_t num_bytes)>& read) {
  constexpr size_t kNumPieces = 16;
  constexpr size_t kPieceBytes = 16384;
  if (num_bytes <= kNumPieces * kPieceBytes) return read(0, num_bytes);
  std::string pieces;
  for (size_t i = 0; i < kNumPieces; ++i) pieces += read((num_bytes - kPieceBytes) * i / (kNumPieces - 1), kPieceBytes);
  return pieces;
}

std::string ModelFile::sample(const TensorInfo& tensor) const {
  const TensorData data = read(tensor);
  return sample_ranges(tensor.num_bytes, [&](size_t offset, size_t num_bytes) {
    return std::string(reinterpret_cast<const char*>(data.bytes.data()) + offset, num_bytes);
  });
}

std::unique_ptr<ModelFile> open_model_file(const std::filesystem::path& path) {
  std::error_code ignored;  // opening the file reports it
  if (std::filesystem::is_directory(path, ignored)) return open_hf_folder(path);
  if (path.extension() == ".safetensors") throw ModelError("give the folder that holds this file and its config.json");
  return open_gguf_model(path);
}

}  // namespace outrider::engine
