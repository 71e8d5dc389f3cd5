#include "engine/formats/gguf_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "engine/formats/indexed_model.h"
#include "engine/formats/printable.h"

namespace outrider::engine {
namespace {

static_assert(std::endian::native == std::endian::little, "files are read in the host's byte order");

// Each is ten or more times what the largest published models need.
constexpr uint64_t kMaxHeaderBytes = uint64_t{256} << 20;
constexpr uint64_t kMaxArrayElements = uint64_t{1} << 24;  // of all arrays together
constexpr uint64_t kMaxKeys = 1 << 16;
constexpr uint64_t kMaxTensors = 1 << 16;

constexpr uint32_t kI32TypeId = 26;
constexpr uint32_t kI64TypeId = 27;
constexpr uint32_t kMaxDims = 4;
constexpr int64_t kDefaultAlignment = 32;
constexpr int64_t kMaxAlignment = int64_t{1} << 30;

enum class ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

constexpr std::array<std::pair<uint32_t, std::string_view>, 20> kUnsupportedTypes{{
    {4, "Q4_2"},   {5, "Q4_3"},   {9, "Q8_1"},   {15, "Q8_K"},  {19, "IQ1_S"},    {24, "I8"},       {25, "I16"},
    {26, "I32"},   {27, "I64"},   {28, "F64"},   {29, "IQ1_M"}, {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"},
    {34, "TQ1_0"}, {35, "TQ2_0"}, {40, "NVFP4"}, {41, "Q1_0"},  {42, "Q2_0"},     {43, "F8_E4M3"},
}};

[[noreturn]] void refuse_type(const std::string& tensor_name, uint32_t type_id) {
  const auto* known = std::ranges::find_if(kUnsupportedTypes, [&](const auto& type) { return type.first == type_id; });
  std::string message = "tensor " + printable(tensor_name) + " has the unsupported type ";
  message += known != kUnsupportedTypes.end() ? std::string(known->second) : "number " + std::to_string(type_id);
  message += "; use a file whose tensors are all among";
  for (const DTypeInfo& info : kDTypes) message.append(&info == kDTypes.data() ? " " : ", ").append(info.name);
  throw ModelError(message);
}

std::pair<DType, Storage> shown_type(const std::string& tensor_name, uint32_t type_id) {
  if (tensor_name == "d2t" && type_id == kI32TypeId) return {DType::kF32, Storage::kI32};
  if (tensor_name == "d2t" && type_id == kI64TypeId) return {DType::kF32, Storage::kI64};
  const std::optional<DTypeInfo> type = find_dtype(type_id);
  if (!type) refuse_type(tensor_name, type_id);
  return {type->type, Storage::kAsDescribed};
}

void check_count(uint64_t count, uint64_t limit, const std::string& what) {
  if (count > limit) throw ModelError("the header is corrupt: it claims " + std::to_string(count) + " " + what);
}

class HeaderParser {
 public:
  explicit HeaderParser(const InputFile& file) : file_(file) {}

  GgufHeader parse() {
    check_magic_and_version();
    const auto num_tensors = scalar<uint64_t>();
    const auto num_keys = scalar<uint64_t>();
    check_count(num_tensors, kMaxTensors, "tensors");
    check_count(num_keys, kMaxKeys, "keys");

    GgufHeader header;
    for (uint64_t i = 0; i < num_keys; ++i) {
      const std::string key = text();
      if (header.metadata.find(key) != nullptr) throw ModelError("key " + printable(key) + " appears twice");
      const uint64_t offset = position_;
      header.metadata.set(key, value(key));
      header.keys.push_back({key, offset, position_ - offset});
    }
    const uint64_t alignment = data_alignment(header.metadata);
    for (uint64_t i = 0; i < num_tensors; ++i) header.tensors.push_back(tensor(alignment));
    header.data_offset = (position_ + alignment - 1) / alignment * alignment;
    return header;
  }

 private:
  // Valid until the next call.
  std::string_view take(uint64_t num_bytes) {
    constexpr uint64_t kReadAheadBytes = 1 << 18;
    const uint64_t bytes_left = file_.num_bytes() - position_;
    if (num_bytes > bytes_left) {
      throw ModelError("the file is cut off or corrupt: it ends after " + std::to_string(file_.num_bytes()) +
                       " bytes, inside its header; download it again");
    }
    check_count(position_ + num_bytes, kMaxHeaderBytes, "bytes");
    if (position_ + num_bytes > window_offset_ + window_.size()) {
      window_ = file_.read(position_, std::min(bytes_left, std::max(num_bytes, kReadAheadBytes)));
      window_offset_ = position_;
    }
    const std::string_view bytes = std::string_view(window_).substr(position_ - window_offset_, num_bytes);
    position_ += num_bytes;
    return bytes;
  }

  template <typename T>
  T scalar() {
    T result;
    std::memcpy(&result, take(sizeof(T)).data(), sizeof(T));
    return result;
  }

  std::string text() { return std::string(take(scalar<uint64_t>())); }

  // Saturates, so that a range check on the value still fails.
  int64_t unsigned_64() {
    return static_cast<int64_t>(std::min<uint64_t>(scalar<uint64_t>(), std::numeric_limits<int64_t>::max()));
  }

  void check_magic_and_version() {
    const std::string_view magic = take(std::min<uint64_t>(file_.num_bytes(), 4));
    if (magic != "GGUF") throw ModelError("not a GGUF file: it starts with " + printable(magic));
    const auto version = scalar<uint32_t>();
    if (version == 2 || version == 3) return;
    if (version == 2U << 24 || version == 3U << 24) throw ModelError("big-endian GGUF files are not supported");
    throw ModelError("GGUF version " + std::to_string(version) + " is not supported, only 2 and 3");
  }

  int64_t integer(ValueType type, const std::string& key) {
    switch (type) {
      case ValueType::kBool:
      case ValueType::kU8:
        return scalar<uint8_t>();
      case ValueType::kI8:
        return scalar<int8_t>();
      case ValueType::kU16:
        return scalar<uint16_t>();
      case ValueType::kI16:
        return scalar<int16_t>();
      case ValueType::kU32:
        return scalar<uint32_t>();
      case ValueType::kI32:
        return scalar<int32_t>();
      case ValueType::kU64:
        return unsigned_64();
      case ValueType::kI64:
        return scalar<int64_t>();
      default:
        throw ModelError("key " + printable(key) + " has the unsupported value type " +
                         std::to_string(static_cast<uint32_t>(type)));
    }
  }

  template <typename ReadElement>
  static Metadata::Value elements(uint64_t count, const ReadElement& read_element) {
    std::vector<std::invoke_result_t<ReadElement>> result;  // not reserved, since the count may be a lie
    while (result.size() < count) result.push_back(read_element());
    result.shrink_to_fit();
    return result;
  }

  Metadata::Value array(const std::string& key) {
    const auto type = scalar<ValueType>();
    const auto count = scalar<uint64_t>();
    check_count(count, kMaxArrayElements - num_array_elements_, "elements for key " + printable(key));
    num_array_elements_ += count;
    if (type == ValueType::kString) return elements(count, [&] { return text(); });
    if (type == ValueType::kF32) return elements(count, [&] { return scalar<float>(); });
    if (type == ValueType::kF64) return elements(count, [&] { return static_cast<float>(scalar<double>()); });
    return elements(count, [&] { return integer(type, key); });
  }

  Metadata::Value value(const std::string& key) {
    const auto type = scalar<ValueType>();
    if (type == ValueType::kArray) return array(key);
    if (type == ValueType::kString) return text();
    if (type == ValueType::kBool) return scalar<uint8_t>() != 0;
    if (type == ValueType::kF32) return static_cast<double>(scalar<float>());
    if (type == ValueType::kF64) return scalar<double>();
    return integer(type, key);
  }

  static uint64_t data_alignment(const Metadata& metadata) {
    const int64_t alignment = metadata.integer("general.alignment").value_or(kDefaultAlignment);
    if (alignment <= 0 || alignment > kMaxAlignment || !std::has_single_bit(static_cast<uint64_t>(alignment))) {
      throw ModelError("general.alignment is " + std::to_string(alignment) + ", not a power of two up to 2^30");
    }
    return static_cast<uint64_t>(alignment);
  }

  GgufTensor tensor(uint64_t alignment) {
    const std::string name = text();
    const auto num_dims = scalar<uint32_t>();
    check_count(num_dims, kMaxDims, "dimensions for tensor " + printable(name));
    std::vector<int64_t> dims(num_dims);
    for (int64_t& dim : dims) dim = unsigned_64();
    const auto type_id = scalar<uint32_t>();
    const auto [type, storage] = shown_type(name, type_id);
    const auto offset = scalar<uint64_t>();
    if (offset % alignment != 0) {
      throw ModelError("tensor " + printable(name) + " is not aligned to " + std::to_string(alignment) + " bytes");
    }
    return {describe_tensor(name, type, std::move(dims)), offset, storage};
  }

  const InputFile& file_;
  std::string window_;  // the file's bytes from window_offset_ on
  uint64_t window_offset_ = 0;
  uint64_t position_ = 0;
  uint64_t num_array_elements_ = 0;
};

}  // namespace

GgufHeader read_gguf_header(const InputFile& file) {
  GgufHeader header = HeaderParser(file).parse();
  std::vector<Extent> extents;
  extents.reserve(header.tensors.size());
  for (const GgufTensor& tensor : header.tensors) {
    extents.push_back({tensor.info.name, tensor.offset, tensor.stored_bytes()});
  }
  file.check_extents(header.data_offset, std::move(extents));
  return header;
}

}  // namespace outrider::engine
