#include "engine/formats/gguf_model.h"

#include <cstring>
#include <string>
#include <utility>

#include "engine/formats/gguf_header.h"
#include "engine/formats/indexed_model.h"
#include "engine/formats/input_file.h"

namespace outrider::engine {
namespace {

constexpr size_t kPartDigits = 5;
constexpr int64_t kMaxParts = 99999;

// Newer converters stack a DeltaNet layer's input projections in pairs. Each pair is shown as the two tensors that
// older files hold, which are runs of its rows.
std::vector<GgufTensor> unstack(const GgufTensor& tensor, const Metadata& metadata) {
  const TensorInfo& info = tensor.info;
  const std::string layer = info.name.substr(0, info.name.find('.', std::size("blk")) + 1);
  const bool is_qkv_gate = info.name == layer + "attn_qkv_gate.weight";
  if (info.dims.size() != 2 || (!is_qkv_gate && info.name != layer + "ssm_beta_alpha.weight")) return {tensor};

  const std::string key =
      metadata.text("general.architecture").value_or("") + (is_qkv_gate ? ".ssm.inner_size" : ".ssm.time_step_rank");
  const int64_t num_second_rows = metadata.integer(key).value_or(0);
  if (num_second_rows <= 0 || num_second_rows >= info.dims[1]) {
    throw ModelError("tensor " + printable(info.name) + " does not fit key " + printable(key));
  }
  const auto rows = [&](const char* name, uint64_t offset, int64_t num_rows) {
    return GgufTensor{describe_tensor(layer + name, info.type, {info.dims[0], num_rows}), offset, tensor.storage};
  };
  const GgufTensor first =
      rows(is_qkv_gate ? "attn_qkv.weight" : "ssm_beta.weight", tensor.offset, info.dims[1] - num_second_rows);
  return {first, rows(is_qkv_gate ? "attn_gate.weight" : "ssm_alpha.weight", first.offset + first.stored_bytes(),
                      num_second_rows)};
}

template <typename Integer>
TensorData to_floats(const TensorData& stored) {
  const size_t num_values = stored.bytes.size() / sizeof(Integer);
  const TensorBuffer buffer(num_values * sizeof(float));
  for (size_t i = 0; i < num_values; ++i) {
    Integer integer = 0;
    std::memcpy(&integer, &stored.bytes[i * sizeof integer], sizeof integer);
    const auto value = static_cast<float>(integer);
    std::memcpy(buffer.start + i * sizeof value, &value, sizeof value);
  }
  return buffer.data;
}

TensorData as_described(Storage storage, const TensorData& stored) {
  if (storage == Storage::kI32) return to_floats<int32_t>(stored);
  if (storage == Storage::kI64) return to_floats<int64_t>(stored);
  return stored;
}

void add_tensors(const std::shared_ptr<const InputFile>& file, const GgufHeader& header, IndexedModel& model) {
  for (const GgufTensor& stored : header.tensors) {
    for (const GgufTensor& tensor : unstack(stored, model.metadata())) {
      TensorInfo info = tensor.info;
      const uint64_t start = header.data_offset + tensor.offset;
      IndexedModel::RangeReader read_range;
      if (tensor.storage == Storage::kAsDescribed) {
        read_range = [file, start](size_t offset, size_t num_bytes) { return file->read(start + offset, num_bytes); };
      } else {
        info.num_scratch_bytes = tensor.stored_bytes();
      }
      const auto read = [file, tensor, start] {
        return as_described(tensor.storage, file->map(start, tensor.stored_bytes()));
      };
      model.add_tensor(std::move(info), read, read_range);
    }
  }
}

// Returns how many tensors the part stores.
size_t add_part(const std::filesystem::path& path, int64_t index, int64_t num_parts, IndexedModel& model) {
  const auto file = std::make_shared<const InputFile>(path);
  const GgufHeader header = read_gguf_header(*file);
  if (header.metadata.integer("split.no") != index || header.metadata.integer("split.count") != num_parts) {
    throw ModelError("its header does not say that it is part " + std::to_string(index + 1) + " of " +
                     std::to_string(num_parts));
  }
  add_tensors(file, header, model);
  return header.tensors.size();
}

void add_later_parts(int64_t num_parts, size_t num_first_tensors, IndexedModel& model) {
  if (num_parts > kMaxParts) throw ModelError("split.count is " + std::to_string(num_parts) + ", which is too many");
  const std::string first_suffix = gguf_part_suffix(0, num_parts);
  if (model.metadata().integer("split.no").value_or(0) != 0) {
    throw ModelError("this is a later part of a split model; give the file whose name ends in " + first_suffix);
  }
  std::string prefix = model.path().string();
  if (!prefix.ends_with(first_suffix)) {
    throw ModelError("this is the first part of a split model, so its name must end in " + first_suffix);
  }
  prefix.resize(prefix.size() - first_suffix.size());

  size_t num_stored = num_first_tensors;
  for (int64_t index = 1; index < num_parts; ++index) {
    const std::filesystem::path path = prefix + gguf_part_suffix(index, num_parts);
    num_stored += in_member(path, [&] { return add_part(path, index, num_parts, model); });
  }
  const std::optional<int64_t> num_tensors = model.metadata().integer("split.tensors.count");
  if (num_tensors && std::cmp_not_equal(*num_tensors, num_stored)) {
    throw ModelError("the parts hold " + std::to_string(num_stored) + " tensors, but split.tensors.count is " +
                     std::to_string(*num_tensors));
  }
}

}  // namespace

std::string gguf_part_suffix(int64_t index, int64_t num_parts) {
  const auto padded = [](int64_t number) {
    const std::string digits = std::to_string(number);
    return std::string(kPartDigits - digits.size(), '0') + digits;
  };
  return std::string("-").append(padded(index + 1)).append("-of-").append(padded(num_parts)).append(".gguf");
}

std::unique_ptr<ModelFile> open_gguf_model(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  GgufHeader header = read_gguf_header(*file);
  auto model = std::make_unique<IndexedModel>(path, std::move(header.metadata));
  add_tensors(file, header, *model);
  const int64_t num_parts = model->metadata().integer("split.count").value_or(1);
  if (num_parts > 1) add_later_parts(num_parts, header.tensors.size(), *model);
  return model;
}

}  // namespace outrider::engine
