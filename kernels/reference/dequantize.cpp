#include "kernels/reference/dequantize.h"

#include <cmath>
#include <cstring>

#include "kernels/coded_blocks.h"

namespace outrider::kernels {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are stored little-endian");

uint16_t read_u16(const uint8_t* at) {
  uint16_t bits = 0;
  std::memcpy(&bits, at, sizeof bits);
  return bits;
}

float read_f16(const uint8_t* at) { return f16_to_float(read_u16(at)); }

void decode_f32(const uint8_t* block, float* values) { std::memcpy(values, block, sizeof(float)); }
void decode_f16(const uint8_t* block, float* values) { *values = read_f16(block); }
void decode_bf16(const uint8_t* block, float* values) { *values = bf16_to_float(read_u16(block)); }

// An FP16 scale and 32 signed bytes.
void decode_q8_0(const uint8_t* block, float* __restrict values) {
  const float scale = read_f16(block);
  for (int i = 0; i < 32; ++i) values[i] = scale * static_cast<float>(static_cast<int8_t>(block[2 + i]));
}

// An FP16 scale and 16 bytes; byte i holds codes i (low) and i + 16 (high), offset by 8.
void decode_q4_0(const uint8_t* block, float* __restrict values) {
  const float scale = read_f16(block);
  for (int i = 0; i < 16; ++i) {
    values[i] = scale * static_cast<float>((block[2 + i] & 15) - 8);
    values[i + 16] = scale * static_cast<float>((block[2 + i] >> 4) - 8);
  }
}

// Q4_K and Q5_K have eight groups of 32 codes, each with a 6-bit scale and a 6-bit minimum. Of the twelve bytes that
// hold these, 0-3 have the first four scales and 4-7 the first four minimums. The last four of each have their low
// bits in the nibbles of bytes 8-11 (`kind` 0, scales, in the low one), and their high bits on top of the first four.
int six_bit_factor(const uint8_t* packed, int group, int kind) {
  const int first = packed[4 * kind + group % 4];
  if (group < 4) return first & 63;
  return ((packed[4 + group] >> (4 * kind)) & 15) | (first >> 6 << 4);
}

// FP16 units for the scales and the minimums, the twelve bytes, Q5_K's fifth bits, and the nibbles.
template <bool kHasFifthBit>
void decode_q4_k_or_q5_k(const uint8_t* block, float* __restrict values) {
  const float scale_unit = read_f16(block);
  const float minimum_unit = read_f16(block + 2);
  const uint8_t* fifth_bits = block + 16;
  const uint8_t* nibbles = block + (kHasFifthBit ? 48 : 16);
  for (int group = 0; group < 8; ++group) {
    const float scale = scale_unit * static_cast<float>(six_bit_factor(block + 4, group, 0));
    const float minimum = minimum_unit * static_cast<float>(six_bit_factor(block + 4, group, 1));
    for (int i = 0; i < 32; ++i) {
      int code = (nibbles[group / 2 * 32 + i] >> (group % 2 * 4)) & 15;
      if (kHasFifthBit) code |= ((fifth_bits[i] >> group) & 1) << 4;
      values[32 * group + i] = scale * static_cast<float>(code) - minimum;
    }
  }
}

// 128 bytes of low nibbles, 64 of high bit pairs, a signed scale for every 16 codes, and the scales' FP16 unit.
void decode_q6_k(const uint8_t* block, float* __restrict values) {
  const float scale_unit = read_f16(block + 208);
  for (int group = 0; group < 16; ++group) {
    const float scale = scale_unit * static_cast<float>(static_cast<int8_t>(block[192 + group]));
    const int half = group / 8;
    const int quarter = group % 8 / 2;
    const int low_at = 64 * half + 16 * (group % 4);
    const int high_at = 128 + 32 * half + 16 * (group % 2);
    for (int i = 0; i < 16; ++i) {
      const int low = (block[low_at + i] >> (quarter / 2 * 4)) & 15;
      const int high = (block[high_at + i] >> (2 * quarter)) & 3;
      values[16 * group + i] = scale * static_cast<float>((low | (high << 4)) - 32);
    }
  }
}

// Every product is exact in FP32, so only an offset's addition rounds.
template <DType kType>
void decode_coded(const uint8_t* bytes, float* __restrict values) {
  using Block = CodedBlock<kType>;
  constexpr int kFactorValues = 16;
  constexpr int kBlockValues = dtype_info(kType).block_values;
  Block block{};
  block.bytes = bytes;
  block.grids = &kGrids;
  float unit = 0;
  if constexpr (kType == DType::kMXFP4) {
    unit = std::bit_cast<float>(block.unit_bits());
  } else {
    unit = read_f16(bytes + Block::kUnitAt) * Block::kUnitScale;
  }
  for (int first = 0; first < kBlockValues; first += kFactorValues) {
    const float scale = unit * static_cast<float>(block.factor(first));
    float offset = -0.0F;  // unlike 0, adding it keeps the sign of a zero
    if constexpr (Block::kOffsetUnitAt >= 0) {
      offset = read_f16(bytes + Block::kOffsetUnitAt) * Block::kOffsetSign * static_cast<float>(block.offset(first));
    }
    for (int i = first; i < first + kFactorValues; ++i) {
      values[i] = scale * static_cast<float>(Block::kLevels[block.code(i)]) + offset;
    }
  }
}

template <DType kType, auto kDecodeBlock = decode_coded<kType>>
void decode_blocks(const std::byte* blocks, std::span<float> values) {
  constexpr DTypeInfo kInfo = dtype_info(kType);
  const auto* bytes = reinterpret_cast<const uint8_t*>(blocks);
  for (size_t block = 0; block < values.size() / kInfo.block_values; ++block) {
    kDecodeBlock(bytes + block * kInfo.block_bytes, &values[block * kInfo.block_values]);
  }
}

// Drops the lowest `num_bits`, rounding to nearest even.
uint32_t round_off(uint32_t bits, uint32_t num_bits) {
  return (bits + (1U << (num_bits - 1)) - 1 + ((bits >> num_bits) & 1U)) >> num_bits;
}

constexpr uint32_t kExponentBiasDifference = (127U - 15U) << 23U;

}  // namespace

float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  uint32_t wide = (magnitude << 13U) + kExponentBiasDifference;
  if (magnitude >= 0x7C00U) wide |= 0x7F800000U;                                                      // infinite or NaN
  if (magnitude < 0x0400U) wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);  // subnormal
  return std::bit_cast<float>(wide | ((bits & 0x8000U) << 16U));
}

uint16_t float_to_f16(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000U : 0U;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return sign | 0x7E00U;
  if (magnitude >= 65520.0F) return sign | 0x7C00U;
  if (magnitude < 0x1p-14F) return sign | static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  return sign | round_off(std::bit_cast<uint32_t>(magnitude) - kExponentBiasDifference, 13);
}

uint16_t float_to_bf16(float value) {
  return std::isnan(value) ? 0x7FC0U : round_off(std::bit_cast<uint32_t>(value), 16);
}

void dequantize(DType type, const std::byte* blocks, std::span<float> values) {
  switch (type) {
    case DType::kF32:
      return decode_blocks<DType::kF32, decode_f32>(blocks, values);
    case DType::kF16:
      return decode_blocks<DType::kF16, decode_f16>(blocks, values);
    case DType::kBF16:
      return decode_blocks<DType::kBF16, decode_bf16>(blocks, values);
    case DType::kQ8_0:
      return decode_blocks<DType::kQ8_0, decode_q8_0>(blocks, values);
    case DType::kQ4_0:
      return decode_blocks<DType::kQ4_0, decode_q4_0>(blocks, values);
    case DType::kQ4_K:
      return decode_blocks<DType::kQ4_K, decode_q4_k_or_q5_k<false>>(blocks, values);
    case DType::kQ5_K:
      return decode_blocks<DType::kQ5_K, decode_q4_k_or_q5_k<true>>(blocks, values);
    case DType::kQ6_K:
      return decode_blocks<DType::kQ6_K, decode_q6_k>(blocks, values);
    case DType::kQ4_1:
      return decode_blocks<DType::kQ4_1>(blocks, values);
    case DType::kQ5_0:
      return decode_blocks<DType::kQ5_0>(blocks, values);
    case DType::kQ5_1:
      return decode_blocks<DType::kQ5_1>(blocks, values);
    case DType::kQ2_K:
      return decode_blocks<DType::kQ2_K>(blocks, values);
    case DType::kQ3_K:
      return decode_blocks<DType::kQ3_K>(blocks, values);
    case DType::kMXFP4:
      return decode_blocks<DType::kMXFP4>(blocks, values);
    case DType::kIQ4_NL:
      return decode_blocks<DType::kIQ4_NL>(blocks, values);
    case DType::kIQ4_XS:
      return decode_blocks<DType::kIQ4_XS>(blocks, values);
    case DType::kIQ3_XXS:
      return decode_blocks<DType::kIQ3_XXS>(blocks, values);
    case DType::kIQ3_S:
      return decode_blocks<DType::kIQ3_S>(blocks, values);
    case DType::kIQ2_XXS:
      return decode_blocks<DType::kIQ2_XXS>(blocks, values);
    case DType::kIQ2_XS:
      return decode_blocks<DType::kIQ2_XS>(blocks, values);
    case DType::kIQ2_S:
      return decode_blocks<DType::kIQ2_S>(blocks, values);
  }
}

}  // namespace outrider::kernels
