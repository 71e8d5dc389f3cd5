#include "engine/slots/storage.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "engine/concat.h"
#include "engine/loaded_model.h"
#include "engine/slots/folder.h"

namespace outrider::engine {
namespace {

constexpr size_t kAdapterPieceBytes = size_t{1} << 20U;

// Reading every byte would add many seconds to each start. Training, merging and quantising change a tensor throughout.
void hash_weights(const ModelFile& file, Hasher& hasher) {
  std::vector<const TensorInfo*> tensors;
  for (const TensorInfo& tensor : file.tensors()) tensors.push_back(&tensor);
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  for (const TensorInfo* tensor : tensors) {
    hasher.add(concat(tensor->name, ' ', static_cast<uint32_t>(tensor->type), ' ', tensor->num_bytes, '\n'));
    hasher.add(file.sample(*tensor));
  }
}

// Names, tokenizers and templates may be mended without changing what a token's state is.
void hash_architecture(const Metadata& metadata, Hasher& hasher) {
  const std::string prefix = metadata.text("general.architecture").value_or("") + ".";
  const auto hash_value = [&hasher](const auto& value) {
    if constexpr (std::ranges::range<decltype(value)>) {
      for (const auto& element : value) hasher.add(concat(std::hexfloat, element, ' '));
    } else {
      hasher.add(concat(std::hexfloat, value));
    }
  };
  for (const auto& [key, value] : metadata.values()) {
    if (!key.starts_with(prefix)) continue;
    hasher.add(concat('\n', key, '='));
    std::visit(hash_value, value);
  }
}

void hash_settings(const config::ModelSettings& settings, Hasher& hasher) {
  const auto hash_all = [&hasher](const auto&... values) {
    (hasher.add(values ? concat('\n', std::hexfloat, *values) : "\n"), ...);
  };
  // A new member of the struct stops this from compiling.
  const auto& [scaling, base, factor, original, extrapolation, attention, fast, slow] = settings.rope;
  hash_all(scaling, base, factor, original, extrapolation, attention, fast, slow);
  hasher.add(concat('\n', static_cast<int>(settings.key_type), ' ', static_cast<int>(settings.value_type)));
}

// A file, or the adapter_* files of a folder.
Digest identify_adapter(const std::filesystem::path& path) {
  std::vector<std::filesystem::path> files;
  std::error_code is_no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(path, is_no_folder)) {
    if (entry.path().filename().string().starts_with("adapter_")) files.push_back(entry.path());
  }
  if (is_no_folder) files = {path};
  std::ranges::sort(files);
  Hasher hasher;
  std::string piece(kAdapterPieceBytes, '\0');
  for (const std::filesystem::path& file : files) {
    std::error_code ignored;  // loading the adapter reports what is wrong with it
    if (!std::filesystem::is_regular_file(file, ignored)) continue;
    for (std::ifstream stream(file, std::ios::binary); stream;) {
      stream.read(piece.data(), std::ssize(piece));
      hasher.add(std::string_view(piece).substr(0, stream.gcount()));
    }
  }
  return hasher.digest();
}

Digest identify_drafter(const std::filesystem::path& path) {
  const std::unique_ptr<ModelFile> file = open_model_file(path);
  Hasher hasher;
  hash_weights(*file, hasher);
  hash_architecture(file->metadata(), hasher);
  return hasher.digest();
}

ModelIdentity identify_target(const config::EngineSettings& settings) {
  const std::unique_ptr<ModelFile> file = open_model_file(settings.model_path);
  Hasher weights;
  hash_weights(*file, weights);
  Hasher mathematics;
  hash_architecture(file->metadata(), mathematics);
  hash_settings(settings.model, mathematics);
  return {.weights = weights.digest(), .mathematics = mathematics.digest()};
}

}  // namespace

std::shared_ptr<const SlotStorage> open_slot_storage(const std::filesystem::path& folder,
                                                     const config::EngineSettings& settings) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    throw SettingsError(concat("--slot-save-path names ", folder.string(), ", which is no folder; create it first"));
  }
  remove_partial_files(folder);
  ModelIdentity identity = naming_model(settings.model_path, [&] { return identify_target(settings); });
  if (const std::filesystem::path& path = settings.draft.model_path; !path.empty() && !settings.draft.is_off()) {
    identity.drafter = naming_model(path, [&] { return identify_drafter(path); });
  }
  for (const config::AdapterSetting& adapter : settings.model.adapters) {
    identity.adapters.push_back(identify_adapter(adapter.path));
  }
  return std::make_shared<const SlotStorage>(SlotStorage{folder, std::move(identity)});
}

}  // namespace outrider::engine
