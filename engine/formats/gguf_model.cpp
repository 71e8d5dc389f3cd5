#include "engine/formats/gguf_model.h"

#include <string>
#include <utility>

#include "engine/formats/gguf_header.h"
#include "engine/formats/indexed_model.h"
#include "engine/formats/input_file.h"

namespace outrider::engine {
namespace {

constexpr size_t kPartDigits = 5;
constexpr int64_t kMaxParts = 99999;

void add_tensors(const std::shared_ptr<const InputFile>& file, const GgufHeader& header, IndexedModel& model) {
  for (const GgufTensor& tensor : header.tensors) {
    model.add_tensor(tensor.info, [file, offset = header.data_offset + tensor.offset, size = tensor.info.num_bytes] {
      return file->map(offset, size);
    });
  }
}

void add_part(const std::filesystem::path& path, int64_t index, int64_t num_parts, IndexedModel& model) {
  const auto file = std::make_shared<const InputFile>(path);
  const GgufHeader header = read_gguf_header(*file);
  if (header.metadata.integer("split.no") != index || header.metadata.integer("split.count") != num_parts) {
    throw ModelError("its header does not say that it is part " + std::to_string(index + 1) + " of " +
                     std::to_string(num_parts));
  }
  add_tensors(file, header, model);
}

void add_later_parts(int64_t num_parts, IndexedModel& model) {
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

  for (int64_t index = 1; index < num_parts; ++index) {
    const std::filesystem::path path = prefix + gguf_part_suffix(index, num_parts);
    in_member(path, [&] { add_part(path, index, num_parts, model); });
  }
  const std::optional<int64_t> num_tensors = model.metadata().integer("split.tensors.count");
  if (num_tensors && *num_tensors != std::ssize(model.tensors())) {
    throw ModelError("the parts hold " + std::to_string(model.tensors().size()) +
                     " tensors, but split.tensors.count is " + std::to_string(*num_tensors));
  }
}

}  // namespace

std::string gguf_part_suffix(int64_t index, int64_t num_parts) {
  const auto padded = [](int64_t number) {
    const std::string digits = std::to_string(number);
    return std::string(kPartDigits - digits.size(), '0') + digits;
  };
  return "-" + padded(index + 1) + "-of-" + padded(num_parts) + ".gguf";
}

std::unique_ptr<ModelFile> open_gguf_model(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  GgufHeader header = read_gguf_header(*file);
  auto model = std::make_unique<IndexedModel>(path, std::move(header.metadata));
  add_tensors(file, header, *model);
  const int64_t num_parts = model->metadata().integer("split.count").value_or(1);
  if (num_parts > 1) add_later_parts(num_parts, *model);
  return model;
}

}  // namespace outrider::engine
