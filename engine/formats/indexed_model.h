// The ModelFile that every format fills in: keys, and for each tensor a way to get its bytes.
#pragma once

#include <functional>
#include <map>
#include <utility>

#include "engine/formats/model_file.h"

namespace outrider::engine {

// Checks the shape, drops trailing ones and works out the size. Throws ModelError.
TensorInfo describe_tensor(std::string name, DType type, std::vector<int64_t> dims);

class IndexedModel final : public ModelFile {
 public:
  using Reader = std::function<TensorData()>;
  using RangeReader = std::function<std::string(size_t offset, size_t num_bytes)>;

  IndexedModel(std::filesystem::path path, Metadata metadata)
      : path_(std::move(path)), metadata_(std::move(metadata)) {}

  // Throws ModelError if the name is taken.
  void add_tensor(TensorInfo tensor, Reader reader, RangeReader range_reader = {});

  [[nodiscard]] const std::filesystem::path& path() const override { return path_; }
  [[nodiscard]] const Metadata& metadata() const override { return metadata_; }
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const override { return tensors_; }
  [[nodiscard]] const TensorInfo* find_tensor(std::string_view name) const override;
  [[nodiscard]] TensorData read(const TensorInfo& tensor) const override;
  [[nodiscard]] std::string sample(const TensorInfo& tensor) const override;

 private:
  std::filesystem::path path_;
  Metadata metadata_;
  std::vector<TensorInfo> tensors_;
  std::vector<Reader> readers_;             // parallel to tensors_
  std::vector<RangeReader> range_readers_;  // likewise; empty where a tensor is not stored as it is shown
  std::map<std::string, size_t, std::less<>> indices_;
};

}  // namespace outrider::engine
