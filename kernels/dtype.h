// The element types of stored tensors, and the size of their blocks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace outrider {

using TokenId = int32_t;

// Values are GGUF's type ids.
enum class DType : uint32_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ8_0 = 8,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kBF16 = 30
};

struct DTypeInfo {
  DType type;
  std::string_view name;
  int block_values;
  int block_bytes;
};

inline constexpr std::array<DTypeInfo, 8> kDTypes{{
    {DType::kF32, "F32", 1, 4},
    {DType::kF16, "F16", 1, 2},
    {DType::kBF16, "BF16", 1, 2},
    {DType::kQ8_0, "Q8_0", 32, 34},
    {DType::kQ4_0, "Q4_0", 32, 18},
    {DType::kQ4_K, "Q4_K", 256, 144},
    {DType::kQ5_K, "Q5_K", 256, 176},
    {DType::kQ6_K, "Q6_K", 256, 210},
}};

// Empty for a type that no backend reads.
constexpr std::optional<DTypeInfo> find_dtype(uint32_t gguf_id) {
  for (const DTypeInfo& info : kDTypes) {
    if (static_cast<uint32_t>(info.type) == gguf_id) return info;
  }
  return std::nullopt;
}

constexpr DTypeInfo dtype_info(DType type) { return find_dtype(static_cast<uint32_t>(type)).value(); }

// `num_values` is a multiple of the type's block.
constexpr size_t dtype_bytes(DType type, int64_t num_values) {
  const DTypeInfo info = dtype_info(type);
  return static_cast<size_t>(num_values / info.block_values) * static_cast<size_t>(info.block_bytes);
}

}  // namespace outrider
