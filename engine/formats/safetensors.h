// The tensors of a Hugging Face folder, as they are stored.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/formats/input_file.h"

namespace outrider::engine {

inline constexpr const char* kSafetensorsFile = "model.safetensors";
inline constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

struct StoredTensor {
  std::string name;
  std::string type_name;      // as safetensors spells it
  std::vector<int64_t> dims;  // the contiguous dimension first
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;  // from the start of the file
  uint64_t num_bytes = 0;

  // Throws ModelError unless the type is F32, F16 or BF16 and the shape fits the size.
  [[nodiscard]] TensorInfo describe() const;
  [[nodiscard]] TensorData map() const { return file->map(offset, num_bytes); }
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The files, all in its own folder, that an index refers to. Throws ModelError.
std::set<std::string> read_shard_names(const std::filesystem::path& index_path);

// Throws ModelError.
StoredTensors read_safetensors_file(const std::filesystem::path& path);
// From the single file, or else the shards that the index names. Throws ModelError.
StoredTensors read_safetensors_folder(const std::filesystem::path& folder);

}  // namespace outrider::engine
