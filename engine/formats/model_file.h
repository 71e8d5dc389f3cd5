// A model on disk, seen in GGUF's terms whatever its format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/metadata.h"
#include "kernels/dtype.h"

namespace outrider::engine {

struct TensorInfo {
  std::string name;
  DType type = DType::kF32;
  std::vector<int64_t> dims;  // the contiguous dimension first, without trailing ones (but never empty)
  size_t num_bytes = 0;
  size_t num_scratch_bytes = 0;  // held besides while it is read, if it is not stored as it is shown
};

// A tensor's bytes. They leave the process's resident memory when the last copy of this is destroyed.
struct TensorData {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
  // Asks the system to forget the file's pages. For when the owner is gone and the file is not; it may be empty.
  std::function<void()> drop_page_cache;
};

// A Hugging Face folder shows the keys, tensor names and values that a GGUF conversion of it would hold, tokenizer and
// chat template included, so nothing past this interface knows the format.
class ModelFile {
 public:
  ModelFile() = default;
  ModelFile(const ModelFile&) = delete;
  ModelFile& operator=(const ModelFile&) = delete;
  virtual ~ModelFile() = default;

  [[nodiscard]] virtual const std::filesystem::path& path() const = 0;
  [[nodiscard]] virtual const Metadata& metadata() const = 0;
  [[nodiscard]] virtual const std::vector<TensorInfo>& tensors() const = 0;
  [[nodiscard]] virtual const TensorInfo* find_tensor(std::string_view name) const = 0;  // null if absent
  [[nodiscard]] virtual TensorData read(const TensorInfo& tensor) const = 0;
  // A small tensor's bytes, or evenly spread pieces of a large one's, which a GGUF file gives without reading the rest.
  [[nodiscard]] virtual std::string sample(const TensorInfo& tensor) const;
};

// What ModelFile::sample gives, from a function that reads a range of the tensor.
std::string sample_ranges(size_t num_bytes, const std::function<std::string(size_t offset, size_t num_bytes)>& read);

// Opens a GGUF file or a safetensors folder. It reads headers only, and checks them against the files' sizes.
// Throws ModelError.
std::unique_ptr<ModelFile> open_model_file(const std::filesystem::path& path);

}  // namespace outrider::engine
