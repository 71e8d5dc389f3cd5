#include "engine/quantize/gguf_writer.h"

#include <utility>

namespace outrider::engine {
namespace {

enum class WrittenType : uint32_t { kU32 = 4, kI32, kF32, kBool, kString, kArray, kI64 = 11 };

class HeaderBytes {
 public:
  template <typename Scalar>
  HeaderBytes& add(Scalar value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  HeaderBytes& add(const std::string& text) {
    add(uint64_t{text.size()}).bytes += text;
    return *this;
  }

  void add_value(bool value) { add(WrittenType::kBool).add(value); }
  void add_value(double value) { add(WrittenType::kF32).add(static_cast<float>(value)); }
  void add_value(const std::string& text) { add(WrittenType::kString).add(text); }
  void add_value(int64_t value) {
    if (std::in_range<uint32_t>(value)) {
      add(WrittenType::kU32).add(static_cast<uint32_t>(value));
    } else {
      add(WrittenType::kI64).add(value);
    }
  }
  void add_value(const std::vector<float>& values) { add_array(WrittenType::kF32, values); }
  void add_value(const std::vector<std::string>& texts) { add_array(WrittenType::kString, texts); }
  void add_value(const std::vector<int64_t>& values) {
    add_array(WrittenType::kI32, std::vector<int32_t>(values.begin(), values.end()));
  }

  std::string bytes;

 private:
  template <typename Element>
  void add_array(WrittenType type, const std::vector<Element>& elements) {
    add(WrittenType::kArray).add(type).add(uint64_t{elements.size()});
    for (const Element& element : elements) add(element);
  }
};

}  // namespace

std::string encode_gguf_value(const Metadata::Value& value) {
  HeaderBytes out;
  std::visit([&out](const auto& held) { out.add_value(held); }, value);
  return std::move(out.bytes);
}

std::string gguf_padding(size_t num_bytes) {
  constexpr size_t kAlignment = 32;
  return std::string((kAlignment - num_bytes % kAlignment) % kAlignment, '\0');
}

std::string encode_gguf_header(const EncodedKeys& keys, std::span<const TensorInfo> tensors) {
  constexpr uint32_t kVersion = 3;
  HeaderBytes out{std::string(kGgufMagic)};
  out.add(kVersion).add(uint64_t{tensors.size()}).add(uint64_t{keys.size()});
  // Programs that read only a file's start look for its general keys there, not behind the vocabulary.
  for (const bool is_general : {true, false}) {
    for (const auto& [name, value] : keys) {
      if (name.starts_with("general.") == is_general) out.add(name).bytes += value;
    }
  }
  uint64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    out.add(tensor.name).add(static_cast<uint32_t>(tensor.dims.size()));
    for (const int64_t dim : tensor.dims) out.add(dim);
    out.add(tensor.type).add(offset);
    offset += tensor.num_bytes + gguf_padding(tensor.num_bytes).size();
  }
  return out.bytes + gguf_padding(out.bytes.size());
}

}  // namespace outrider::engine
