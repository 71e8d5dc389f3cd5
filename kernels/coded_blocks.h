// How a file's blocks hold their weights, for the types that share one form:
//
//   weight i = unit * factor(i) * level of code(i) +- offset unit * offset(i)
//
// The units are a block's FP16 fields, and the rest are small integers. Everything is constexpr, so that CUDA's
// repacking reads blocks with the same code as the reference.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/grids.h"

namespace outrider::kernels {

using Levels = std::array<int8_t, 32>;

constexpr Levels levels_from(int first) {
  Levels levels{};
  for (int8_t& level : levels) level = static_cast<int8_t>(first++);
  return levels;
}

struct BlockBytes {
  static constexpr int kUnitAt = 0;
  static constexpr int kOffsetUnitAt = -1;  // none
  static constexpr float kOffsetSign = 1;
  static constexpr float kUnitScale = 1;  // a power of two that the stored unit lacks
  static constexpr int kMaxFactor = 1;

  // `count` bits, at most nine, from bit `first` of the little-endian number that starts at byte `at`.
  [[nodiscard]] constexpr int bits(int at, int first, int count) const {
    const uint8_t* low = bytes + at + first / 8;
    const int high = first % 8 + count > 8 ? low[1] : 0;
    return ((*low | high << 8) >> (first % 8)) & ((1 << count) - 1);
  }
  [[nodiscard]] constexpr uint16_t half_bits(int at) const { return bytes[at] | bytes[at + 1] << 8; }
  // Each 16 bytes hold 32 codes: the first 16 in the low nibbles, and the others in the high ones.
  [[nodiscard]] constexpr int nibble(int at, int i) const {
    return bits(at + i / 32 * 16 + i % 16, i % 32 / 16 * 4, 4);
  }
  // Each 32 bytes hold 128 codes, in four planes.
  [[nodiscard]] constexpr int two_bits(int at, int i) const {
    return bits(at + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 2);
  }

  [[nodiscard]] static constexpr int factor(int /*i*/) { return 1; }
  [[nodiscard]] static constexpr int offset(int /*i*/) { return 1; }

  const uint8_t* bytes;
  const Grids* grids;  // kGrids, or its copy on a device
};

// Empty for the other types.
template <DType kType>
struct CodedBlock {};

template <>
struct CodedBlock<DType::kQ4_1> : BlockBytes {
  static constexpr Levels kLevels = levels_from(0);
  static constexpr int kOffsetUnitAt = 2;
  [[nodiscard]] constexpr int code(int i) const { return nibble(4, i); }
};

template <>
struct CodedBlock<DType::kQ5_0> : BlockBytes {
  static constexpr Levels kLevels = levels_from(-16);
  [[nodiscard]] constexpr int code(int i) const { return nibble(6, i) | bits(2, i, 1) << 4; }
};

template <>
struct CodedBlock<DType::kQ5_1> : BlockBytes {
  static constexpr Levels kLevels = levels_from(0);
  static constexpr int kOffsetUnitAt = 2;
  [[nodiscard]] constexpr int code(int i) const { return nibble(8, i) | bits(4, i, 1) << 4; }
};

template <>
struct CodedBlock<DType::kQ2_K> : BlockBytes {
  static constexpr Levels kLevels = levels_from(0);
  static constexpr int kUnitAt = 80;
  static constexpr int kOffsetUnitAt = 82;
  static constexpr float kOffsetSign = -1;
  static constexpr int kMaxFactor = 15;
  [[nodiscard]] constexpr int code(int i) const { return two_bits(16, i); }
  [[nodiscard]] constexpr int factor(int i) const { return bits(i / 16, 0, 4); }
  [[nodiscard]] constexpr int offset(int i) const { return bits(i / 16, 4, 4); }
};

template <>
struct CodedBlock<DType::kQ3_K> : BlockBytes {
  static constexpr Levels kLevels = levels_from(-4);
  static constexpr int kUnitAt = 108;
  static constexpr int kMaxFactor = 32;
  [[nodiscard]] constexpr int code(int i) const { return two_bits(32, i) | bits(i % 32, i / 32, 1) << 2; }
  [[nodiscard]] constexpr int factor(int i) const {
    const int group = i / 16;
    return (bits(96 + group % 8, group / 8 * 4, 4) | bits(104 + group % 4, group / 4 * 2, 2) << 4) - 32;
  }
};

// The levels are twice the E2M1 numbers, and the unit is no FP16 field but half of the power of two in the first byte.
template <>
struct CodedBlock<DType::kMXFP4> : BlockBytes {
  static constexpr Levels kLevels{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  [[nodiscard]] constexpr int code(int i) const { return nibble(1, i); }
  // Of the unit in FP32. The two smallest are subnormal.
  [[nodiscard]] constexpr uint32_t unit_bits() const {
    return bytes[0] < 2 ? 0x00200000U << bytes[0] : (bytes[0] - 1U) << 23U;
  }
};

template <>
struct CodedBlock<DType::kIQ4_NL> : BlockBytes {
  static constexpr Levels kLevels{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  [[nodiscard]] constexpr int code(int i) const { return nibble(2, i); }
};

template <>
struct CodedBlock<DType::kIQ4_XS> : BlockBytes {
  static constexpr Levels kLevels = CodedBlock<DType::kIQ4_NL>::kLevels;
  static constexpr int kMaxFactor = 32;
  [[nodiscard]] constexpr int code(int i) const { return nibble(8, i); }
  [[nodiscard]] constexpr int factor(int i) const {
    return (bits(4, i / 32 * 4, 4) | bits(2, i / 32 * 2, 2) << 4) - 32;
  }
};

// The IQ2 and IQ3 types store entries of a code book, and signs. A code is a magnitude's rank, with the bit above it
// set for a positive weight.
template <DType kType, int kEntryWeights>
struct GridBlock : BlockBytes {
  static constexpr int kPositiveBit = kEntryWeights == 8 ? 2 : 3;
  static constexpr int kMaxFactor = 31;

  [[nodiscard]] constexpr int signed_rank(int entry, int signs, int i) const {
    const uint32_t ranks = grids->entries[first_grid_entry(kType) + entry];
    const auto rank = static_cast<int>((ranks >> (i % 4 * 8 + i % kEntryWeights / 4 * 4)) & 7U);
    return rank | (~signs >> (i % 8) & 1) << kPositiveBit;
  }
  // Seven stored signs, and an eighth that makes the number of negative weights even.
  [[nodiscard]] constexpr int even_signs(int at, int first) const {
    const int seven = bits(at, first, 7);
    const int folded = seven ^ seven >> 4;
    return seven | ((folded ^ folded >> 1 ^ folded >> 2 ^ folded >> 3) & 1) << 7;
  }
  [[nodiscard]] constexpr int odd_factor(int at, int first) const { return 2 * bits(at, first, 4) + 1; }
};

template <DType kType>
struct TwoBitGridBlock : GridBlock<kType, 8> {
  static constexpr Levels kLevels{-8, -25, -43, 0, 8, 25, 43, 0};
  static constexpr float kUnitScale = 0.125F;
};

// For each 32 weights, four entries and then a word of signs and a factor.
template <>
struct CodedBlock<DType::kIQ2_XXS> : TwoBitGridBlock<DType::kIQ2_XXS> {
  [[nodiscard]] constexpr int code(int i) const {
    return signed_rank(bytes[2 + i / 32 * 8 + i % 32 / 8], even_signs(6 + i / 32 * 8, i % 32 / 8 * 7), i);
  }
  [[nodiscard]] constexpr int factor(int i) const { return odd_factor(6 + i / 32 * 8, 28); }
};

template <>
struct CodedBlock<DType::kIQ2_XS> : TwoBitGridBlock<DType::kIQ2_XS> {
  [[nodiscard]] constexpr int code(int i) const {
    return signed_rank(bits(2 + i / 8 * 2, 0, 9), even_signs(2 + i / 8 * 2, 9), i);
  }
  [[nodiscard]] constexpr int factor(int i) const { return odd_factor(66, i / 16 * 4); }
};

template <>
struct CodedBlock<DType::kIQ2_S> : TwoBitGridBlock<DType::kIQ2_S> {
  [[nodiscard]] constexpr int code(int i) const {
    return signed_rank(bytes[2 + i / 8] | bits(66, i / 8 * 2, 2) << 8, bytes[34 + i / 8], i);
  }
  [[nodiscard]] constexpr int factor(int i) const { return odd_factor(74, i / 16 * 4); }
};

template <>
struct CodedBlock<DType::kIQ3_XXS> : GridBlock<DType::kIQ3_XXS, 4> {
  static constexpr Levels kLevels{-4, -12, -20, -28, -36, -44, -52, -62, 4, 12, 20, 28, 36, 44, 52, 62};
  static constexpr float kUnitScale = 0.25F;
  [[nodiscard]] constexpr int code(int i) const {
    return signed_rank(bytes[2 + i / 4], even_signs(66 + i / 32 * 4, i % 32 / 8 * 7), i);
  }
  [[nodiscard]] constexpr int factor(int i) const { return odd_factor(66 + i / 32 * 4, 28); }
};

template <>
struct CodedBlock<DType::kIQ3_S> : GridBlock<DType::kIQ3_S, 4> {
  static constexpr Levels kLevels{-1, -3, -5, -7, -9, -11, -13, -15, 1, 3, 5, 7, 9, 11, 13, 15};
  [[nodiscard]] constexpr int code(int i) const {
    return signed_rank(bytes[2 + i / 4] | bits(66, i / 4, 1) << 8, bytes[74 + i / 8], i);
  }
  [[nodiscard]] constexpr int factor(int i) const { return odd_factor(106, i / 32 * 4); }
};

}  // namespace outrider::kernels
