#include "tests/engine/toy_adapter.h"

#include <random>

namespace outrider::testing {
namespace {

constexpr int64_t kRank = 3;

// Of FP32 tensors and text keys.
class AdapterWriter {
 public:
  void add_key(const std::string& key, const std::string& value) {
    constexpr uint32_t kText = 8;
    keys_ += text(key) + bytes(kText) + text(value);
    ++num_keys_;
  }

  std::vector<float> add_random(const std::string& name, const std::vector<int64_t>& dims) {
    std::vector<float> values(dims[0] * dims[1] * dims[2]);
    infos_ += text(name) + bytes(uint32_t{3}) + bytes(dims[0]) + bytes(dims[1]) + bytes(dims[2]) + bytes(DType::kF32) +
              bytes(data_.size());
    for (float& value : values) data_ += bytes(value = std::uniform_real_distribution(-0.3F, 0.3F)(random_));
    data_ = padded(data_);
    ++num_tensors_;
    return values;
  }

  [[nodiscard]] std::string file() const {
    return padded("GGUF" + bytes(uint32_t{3}) + bytes(num_tensors_) + bytes(num_keys_) + keys_ + infos_) + data_;
  }

 private:
  template <typename Value>
  static std::string bytes(Value value) {
    return {reinterpret_cast<const char*>(&value), sizeof(value)};
  }
  static std::string text(const std::string& value) { return bytes(value.size()) + value; }
  static std::string padded(const std::string& part) { return part + std::string(-part.size() % 32, '\0'); }

  std::mt19937 random_{1};  // NOLINT(cert-msc*): the same adapter in every run
  uint64_t num_keys_ = 0;
  uint64_t num_tensors_ = 0;
  std::string keys_;
  std::string infos_;
  std::string data_;
};

}  // namespace

std::string merge_toy_adapter(ToyModel& model, float scale) {
  AdapterWriter writer;
  writer.add_key("general.type", "adapter");
  writer.add_key("adapter.type", "lora");
  writer.add_key("general.architecture", model.metadata().text("general.architecture").value_or(""));
  for (const engine::TensorInfo& tensor : std::vector(model.tensors())) {
    const std::string& name = tensor.name;
    const bool is_matrix = tensor.dims.size() > 1 || name.ends_with("inp_shexp.weight");
    if (!is_matrix || !name.ends_with(".weight") || name.ends_with("conv1d.weight")) continue;
    std::vector<int64_t> dims = tensor.dims;
    dims.resize(3, 1);
    const auto [width, num_rows, num_experts] = std::tuple(dims[0], dims[1], dims[2]);
    const bool is_table = name == "token_embd.weight";
    const std::vector<float> a = is_table ? writer.add_random(name + ".lora_a", {kRank, num_rows, 1})
                                          : writer.add_random(name + ".lora_a", {width, kRank, num_experts});
    const std::vector<float> b = writer.add_random(name + ".lora_b", {kRank, is_table ? width : num_rows, num_experts});
    std::vector<float> values = model.erase_tensor(name);
    for (int64_t i = 0; i < std::ssize(values) * kRank; ++i) {
      const auto [row, column, rank] = std::tuple(i / kRank / width, i / kRank % width, i % kRank);
      values[i / kRank] +=
          scale * (is_table ? a[row * kRank + rank] * b[column * kRank + rank]
                            : b[row * kRank + rank] * a[(row / num_rows * kRank + rank) * width + column]);
    }
    model.add(name, tensor.dims, values);
  }
  return writer.file();
}

}  // namespace outrider::testing
