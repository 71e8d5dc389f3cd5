// One LoRA adapter on disk, seen as llama.cpp's converter would write it.
#pragma once

#include <map>
#include <memory>

#include "engine/models/description.h"

namespace outrider::engine {

inline constexpr std::string_view kAdapterSuffixA = ".lora_a";  // after the name of the model's tensor
inline constexpr std::string_view kAdapterSuffixB = ".lora_b";

struct AdapterFile {
  std::unique_ptr<const ModelFile> contents;
  std::map<std::string, double> alphas;  // by the model's tensor; without one, a pair's factor is 1
  bool is_rank_stabilized = false;       // the factor is alpha / sqrt(rank) rather than alpha / rank
  bool has_rows_for_tokens = true;       // an embedding's A is transposed, as in GGUF

  // What multiplies the pair for this tensor of the model.
  [[nodiscard]] double factor(const std::string& target, int rank) const;
};

// Both read headers only, and throw ModelError. The first takes a GGUF file or a folder.
AdapterFile open_adapter(const std::filesystem::path& path, const ModelDescription& model);
AdapterFile open_peft_folder(const std::filesystem::path& folder, const ModelDescription& model);

}  // namespace outrider::engine
