#include "engine/formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "engine/formats/indexed_model.h"
#include "engine/formats/json_object.h"

namespace outrider::engine {
namespace {

using nlohmann::json;

std::optional<std::vector<int64_t>> sizes(const json* list) {
  if (list == nullptr || !list->is_array()) return std::nullopt;
  std::vector<int64_t> result;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) return std::nullopt;
    result.push_back(item.get<int64_t>());
  }
  return result;
}

// The offset is still from the start of the data section.
StoredTensor parse_entry(const std::string& name, const json& entry) {
  const json* type = find_member(entry, "dtype");
  const auto shape = sizes(find_member(entry, "shape"));
  const auto range = sizes(find_member(entry, "data_offsets"));
  if (type == nullptr || !type->is_string() || !shape || !range || range->size() != 2 ||
      range->front() > range->back()) {
    throw ModelError("tensor " + printable(name) + " lacks a valid dtype, shape or data_offsets");
  }
  return {.name = name,
          .type_name = type->get<std::string>(),
          .dims = {shape->rbegin(), shape->rend()},
          .offset = static_cast<uint64_t>(range->front()),
          .num_bytes = static_cast<uint64_t>(range->back() - range->front())};
}

void add_file(const std::filesystem::path& path, StoredTensors& tensors) {
  const auto file = std::make_shared<const InputFile>(path);
  uint64_t header_bytes = 0;
  if (file->num_bytes() < sizeof header_bytes) throw ModelError("the file is cut off; download it again");
  std::memcpy(&header_bytes, file->read(0, sizeof header_bytes).data(), sizeof header_bytes);
  if (header_bytes > std::min<uint64_t>(kMaxJsonBytes, file->num_bytes() - sizeof header_bytes)) {
    throw ModelError("the file is cut off or not safetensors: it claims a header of " + std::to_string(header_bytes) +
                     " bytes");
  }
  const json header = parse_json_object(file->read(sizeof header_bytes, header_bytes));
  const uint64_t data_offset = sizeof header_bytes + header_bytes;

  std::vector<Extent> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    StoredTensor tensor = parse_entry(name, entry);
    extents.push_back({name, tensor.offset, tensor.num_bytes});
    tensor.file = file;
    tensor.offset += data_offset;
    if (!tensors.emplace(name, std::move(tensor)).second) {
      throw ModelError("tensor " + printable(name) + " is in another shard too");
    }
  }
  file->check_extents(data_offset, std::move(extents));
}

}  // namespace

TensorInfo StoredTensor::describe() const {
  const auto* type = std::ranges::find(kDTypes, type_name, &DTypeInfo::name);
  if (type == kDTypes.end() || type->block_values != 1) {
    throw ModelError("tensor " + printable(name) + " has the unsupported type " + printable(type_name) +
                     "; use an F32, F16 or BF16 checkpoint, or a GGUF file");
  }
  TensorInfo info = describe_tensor(name, type->type, dims);
  if (info.num_bytes != num_bytes) {
    throw ModelError("tensor " + printable(name) + " has " + std::to_string(num_bytes) +
                     " bytes, but its shape needs " + std::to_string(info.num_bytes));
  }
  return info;
}

std::set<std::string> read_shard_names(const std::filesystem::path& index_path) {
  const json index = read_json_object(index_path);
  const json* weight_map = find_member(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) throw ModelError("it has no weight_map");
  std::set<std::string> names;
  for (const json& shard : *weight_map) {
    if (!shard.is_string() || shard.get_ref<const std::string&>().find('/') != std::string::npos) {
      throw ModelError("weight_map holds " + printable(shard.dump()) + ", which is no file name in this folder");
    }
    names.insert(shard.get<std::string>());
  }
  return names;
}

StoredTensors read_safetensors_file(const std::filesystem::path& path) {
  StoredTensors tensors;
  in_member(path, [&] { add_file(path, tensors); });
  return tensors;
}

StoredTensors read_safetensors_folder(const std::filesystem::path& folder) {
  std::set<std::string> names{kSafetensorsFile};
  std::error_code ignored;
  if (!std::filesystem::exists(folder / kSafetensorsFile, ignored)) {
    if (!std::filesystem::exists(folder / kSafetensorsIndex, ignored)) {
      throw ModelError(std::string("the folder has neither ") + kSafetensorsFile + " nor " + kSafetensorsIndex);
    }
    names = in_member(kSafetensorsIndex, [&] { return read_shard_names(folder / kSafetensorsIndex); });
  }
  StoredTensors tensors;
  for (const std::string& name : names) in_member(name, [&] { add_file(folder / name, tensors); });
  return tensors;
}

}  // namespace outrider::engine
