// Values to stored tensors: the inverse of kernels/reference/dequantize.h.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "kernels/dtype.h"

namespace outrider::kernels {

inline constexpr std::array kWritableTypes{
    DType::kF32,  DType::kF16,  DType::kBF16, DType::kQ8_0, DType::kQ4_0, DType::kQ4_1, DType::kQ5_0,
    DType::kQ5_1, DType::kQ2_K, DType::kQ3_K, DType::kQ4_K, DType::kQ5_K, DType::kQ6_K,
};

// Whether all values are finite, and small enough for the type or its FP16 scales.
[[nodiscard]] bool can_hold(DType type, std::span<const float> values);

// Writes dtype_bytes(type, values.size()) bytes in GGUF's layout, at any alignment. The type is writable and can hold
// the values, which are whole blocks. A block's bytes depend on its own values alone.
void quantize(DType type, std::span<const float> values, std::byte* blocks);

}  // namespace outrider::kernels
