// The groups of the types in kernels/coded_blocks.h, for multiply_quantized, but for those in vector_grids.h.
// packed_matrix.cpp has their words' order.
#pragma once

#include "kernels/coded_blocks.h"
#include "kernels/cpu/vector_quantized.h"

namespace outrider::kernels::cpu {
namespace {

inline Words field(Words words, int first, int count) { return (words >> first) & ((1U << count) - 1); }

// Nibble `index` of each word, spread over its bytes: `value` for a bit that is set, and zero for one that is not.
inline Words spread_nibble(Words words, int index, uint32_t value) {
  const auto bits = as<WordBytes>(Words{} + (0x08040201U << (index % 2 * 4)));
  return as<Words>((as<WordBytes>(repeat_byte(words, index / 2)) & bits) == bits) & (value * kEachByte);
}

// Word `index` of a group's codes, from four words that have the first 16 codes in their low nibbles.
inline Words nibble_word(const std::byte* words, int index) {
  return byte_bits(word_at(words, index % 4), index / 4 * 4, 15);
}

struct LevelBytes {
  uint8_t values[16];
};

template <DType kType, int kBias>
constexpr LevelBytes kLevelBytes = [] {
  LevelBytes bytes{};
  for (int i = 0; i < 16; ++i) bytes.values[i] = static_cast<uint8_t>(CodedBlock<kType>::kLevels[i] + kBias);
  return bytes;
}();

// Each code's level, plus kBias.
template <DType kType, int kBias>
Words levels_of(Words codes) {
  return look_up(load<ByteTable>(kLevelBytes<kType, kBias>.values), codes);
}

// Q4_1, Q5_0 and Q5_1: a scale, an offset unless it is Q5_0, a word of fifth bits unless it is Q4_1, and the nibbles.
template <DType kType>
struct SmallBlockGroup : AffineGroup<kType == DType::kQ4_1 ? 8 : 4> {
  SmallBlockGroup(const std::byte* block, int /*group*/) {
    constexpr bool kHasOffset = kType != DType::kQ5_0;
    constexpr bool kHasFifthBit = kType != DType::kQ4_1;
    this->scale = load_f16(block);
    this->negated_minimum = kHasOffset ? load_f16(block + sizeof(Halves)) : this->scale * -16;
    const std::byte* words = block + (kHasOffset ? 2 : 1) * sizeof(Halves);
    for (int i = 0; i < kGroupWords; ++i) {
      this->codes[i] = nibble_word(words + (kHasFifthBit ? kVectorBytes : 0), i);
      if (kHasFifthBit) this->codes[i] |= spread_nibble(word_at(words, 0), i, 16);
    }
  }
};

struct MXFP4Group : AffineGroup<4> {
  MXFP4Group(const std::byte* block, int /*group*/) {
    constexpr int kLargestLevel = 12;
    // The two exponents below FP32's normal range count as zero, since subnormal numbers are slow.
    const Words exponent = load_bytes(block);
    scale = as<Floats>(exponent == 0 ? exponent : (exponent - 1) << 23U);
    negated_minimum = scale * -kLargestLevel;
    for (int i = 0; i < kGroupWords; ++i) {
      codes[i] = levels_of<DType::kMXFP4, kLargestLevel>(nibble_word(block + sizeof(Bytes), i));
    }
  }
};

struct IQ4NLGroup : SignedGroup {
  IQ4NLGroup(const std::byte* block, int /*group*/) {
    scale = load_f16(block);
    for (int i = 0; i < kGroupWords; ++i)
      codes[i] = levels_of<DType::kIQ4_NL, 0>(nibble_word(block + sizeof(Halves), i));
  }
};

// The unit, the factors' high bits, a word of their low bits, and four words for each group.
struct IQ4XSGroup : SignedGroup {
  IQ4XSGroup(const std::byte* block, int group) {
    const Words high = field(load_halves(block + sizeof(Halves)), 2 * group, 2);
    scale = load_f16(block) * to_floats((field(word_at(block, 1), 4 * group, 4) | high << 4U) - 32);
    const std::byte* words = block + ptrdiff_t{2 + 4 * group} * kVectorBytes;
    for (int i = 0; i < kGroupWords; ++i) codes[i] = levels_of<DType::kIQ4_XS, 0>(nibble_word(words, i));
  }
};

// Two units, four words with a factor and a minimum in each byte, and eight words for each four groups.
struct Q2KGroup {
  Q2KGroup(const std::byte* block, int group)
      : unit(load_f16(block)), negated_minimum_unit(-load_f16(block + sizeof(Halves))) {
    const Words both = word_at(block, 1 + group / 2) >> (group % 2 * 16);
    factors = {as<Ints>(field(both, 0, 4)), as<Ints>(field(both, 8, 4))};
    minima = {as<Ints>(field(both, 4, 4)), as<Ints>(field(both, 12, 4))};
    for (int i = 0; i < kGroupWords; ++i) codes[i] = byte_bits(word_at(block, 5 + group / 4 * 8 + i), group % 4 * 2, 3);
  }

  [[nodiscard]] Floats add_product(const InputGroup& input, Floats sums) const {
    sums = multiply_add(to_floats(minima.dot_middle(input)), negated_minimum_unit * input.scale, sums);
    return multiply_add(to_floats(factors.dot_codes(codes, input)), unit * input.scale, sums);
  }

  Words codes[kGroupWords];
  Floats unit;
  Floats negated_minimum_unit;
  HalfFactors<2> factors;
  HalfFactors<1> minima;
};

// The unit, three words of factors, and eight words for each four groups, the first eight paired with third bits.
struct Q3KGroup : HalvedGroup<4> {
  Q3KGroup(const std::byte* block, int group) {
    unit = load_f16(block);
    const std::byte* words = block + sizeof(Halves);
    const Words four = byte_bits(word_at(words, group / 2 % 2), group / 4 * 4, 15) |
                       byte_bits(word_at(words, 2), group / 2 * 2, 3) << 4U;
    const auto factor = [&](int half) { return as<Ints>(field(four, group % 2 * 16 + half * 8, 8)) - 32; };
    factors = {factor(0), factor(1)};
    for (int i = 0; i < kGroupWords; ++i) {
      const Words low = byte_bits(word_at(words, 3 + paired_word(group / 4, i)), group % 4 * 2, 3);
      codes[i] = low | byte_bits(word_at(words, 3 + 2 * i + 1), group, 1) << 2U;
    }
  }
};

}  // namespace
}  // namespace outrider::kernels::cpu
