// The values that stored tensors stand for.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/dtype.h"

namespace outrider::kernels {

float f16_to_float(uint16_t bits);
// Both round to the nearest value, and a tie to the even one.
uint16_t float_to_f16(float value);
uint16_t float_to_bf16(float value);

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16U); }

// Reads dtype_bytes(type, values.size()) bytes in GGUF's layout, at any alignment. `values` holds whole blocks.
void dequantize(DType type, const std::byte* blocks, std::span<float> values);

}  // namespace outrider::kernels
