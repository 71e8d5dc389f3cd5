#include "engine/formats/indexed_model.h"

#include "engine/formats/printable.h"

namespace outrider::engine {

TensorInfo describe_tensor(std::string name, DType type, std::vector<int64_t> dims) {
  constexpr int64_t kMaxValues = int64_t{1} << 48;  // beyond any file, and far from overflow
  int64_t num_values = 1;
  for (const int64_t dim : dims) {
    if (dim <= 0 || dim > kMaxValues / num_values) {
      throw ModelError("tensor " + printable(name) + " has an impossible dimension, " + std::to_string(dim));
    }
    num_values *= dim;
  }
  while (!dims.empty() && dims.back() == 1) dims.pop_back();
  if (dims.empty()) dims.push_back(1);

  const DTypeInfo info = dtype_info(type);
  if (dims.front() % info.block_values != 0) {
    throw ModelError("tensor " + printable(name) + " has rows of " + std::to_string(dims.front()) + " values, but " +
                     std::string(info.name) + " needs a multiple of " + std::to_string(info.block_values));
  }
  return {std::move(name), type, std::move(dims), dtype_bytes(type, num_values)};
}

void IndexedModel::add_tensor(TensorInfo tensor, Reader reader, RangeReader range_reader) {
  if (!indices_.emplace(tensor.name, tensors_.size()).second) {
    throw ModelError("tensor " + printable(tensor.name) + " appears twice");
  }
  tensors_.push_back(std::move(tensor));
  readers_.push_back(std::move(reader));
  range_readers_.push_back(std::move(range_reader));
}

const TensorInfo* IndexedModel::find_tensor(std::string_view name) const {
  const auto found = indices_.find(name);
  return found == indices_.end() ? nullptr : &tensors_[found->second];
}

TensorData IndexedModel::read(const TensorInfo& tensor) const { return readers_[indices_.at(tensor.name)](); }

std::string IndexedModel::sample(const TensorInfo& tensor) const {
  const RangeReader& range_reader = range_readers_[indices_.at(tensor.name)];
  return range_reader ? sample_ranges(tensor.num_bytes, range_reader) : ModelFile::sample(tensor);
}

}  // namespace outrider::engine
