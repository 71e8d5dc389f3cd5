// The groups of the types in kernels/coded_blocks.h, for multiply_quantized. packed_matrix.cpp has their words' order.
#pragma once

#include "kernels/coded_blocks.h"
#include "kernels/cpu/vector_quantized.h"

namespace outrider::kernels::cpu {
namespace {

inline Words field(Words words, int first, int count) { return (words >> first) & ((1U << count) - 1); }

// Four bits from `first` on, each as bit `to` of its own byte.
inline Words spread_bits(Words words, int first, int to) {
  return (field(words, first, 4) * (0x00204081U << to)) & (0x01010101U << to);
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
      if (kHasFifthBit) this->codes[i] |= spread_bits(word_at(words, 0), 4 * i, 4);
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
struct Q2KGroup : HalvedGroup<32> {
  Q2KGroup(const std::byte* block, int group) : minimum_unit(load_f16(block + sizeof(Halves)) * (-1.0F / 32)) {
    unit = load_f16(block);
    const Words both = word_at(block, 1 + group / 2) >> (group % 2 * 16);
    factors = {as<Ints>(field(both, 0, 4)), as<Ints>(field(both, 8, 4))};
    minima = {as<Ints>(field(both, 4, 4)), as<Ints>(field(both, 12, 4))};
    for (int i = 0; i < kGroupWords; ++i) {
      codes[i] = byte_bits(word_at(block, 5 + group / 4 * 8 + i), group % 4 * 2, 3) | 0x20202020U;
    }
  }

  [[nodiscard]] Floats add_product(const InputGroup& input, Floats sums) const {
    return HalvedGroup::add_product(
        input, multiply_add(to_floats(minima.dot_middle(input)), minimum_unit * input.scale, sums));
  }

  Floats minimum_unit;  // negated, and divided by the middle code
  HalfFactors<32> minima;
};

// The unit, three words of factors, and eight words for each four groups, the first eight paired with third bits.
struct Q3KGroup : HalvedGroup<32> {
  Q3KGroup(const std::byte* block, int group) {
    unit = load_f16(block);
    const std::byte* words = block + sizeof(Halves);
    const Words four = byte_bits(word_at(words, group / 2 % 2), group / 4 * 4, 15) |
                       byte_bits(word_at(words, 2), group / 2 * 2, 3) << 4U;
    const auto factor = [&](int half) { return as<Ints>(field(four, group % 2 * 16 + half * 8, 8)) - 32; };
    factors = {factor(0), factor(1)};
    for (int i = 0; i < kGroupWords; ++i) {
      const Words low = byte_bits(word_at(words, 3 + paired_word(group / 4, i)), group % 4 * 2, 3);
      codes[i] = (low | byte_bits(word_at(words, 3 + 2 * i + 1), group, 1) << 2U) + (32 - 4) * 0x01010101U;
    }
  }
};

// The IQ2 and IQ3 types look their entries up in the code book as they go, and so take no more memory than the file.
template <DType kType>
struct GridGroup : HalvedGroup<64> {
  explicit GridGroup(const std::byte* block) { unit = load_f16(block) * CodedBlock<kType>::kUnitScale; }

  static Words ranks_of(Words entries) {
    constexpr int kFirst = first_grid_entry(kType);
    return gather(kGrids.entries + kFirst, entries);
  }
  // Seven signs from bit `first` on, and an eighth that makes the number of negative weights even.
  static Words even_signs(Words words, int first) {
    const Words seven = field(words, first, 7);
    Words parity = seven ^ seven << 4U;
    parity ^= parity << 2U;
    return seven | ((parity ^ parity << 1U) & 0x80U);
  }

  // Eight weights, from the ranks of each four and the signs in a word's low byte.
  void set_octet(int octet, Words first_ranks, Words second_ranks, Words signs) {
    constexpr int kPositiveBit = CodedBlock<kType>::kPositiveBit;
    codes[2 * octet] = levels_of<kType, 64>(first_ranks | spread_bits(~signs, 0, kPositiveBit));
    codes[2 * octet + 1] = levels_of<kType, 64>(second_ranks | spread_bits(~signs, 4, kPositiveBit));
  }
  void set_octet(int octet, Words entries, Words signs) {
    const Words ranks = ranks_of(entries);
    set_octet(octet, byte_bits(ranks, 0, 3), byte_bits(ranks, 4, 3), signs);
  }
  // From the nibbles at these bits.
  void set_factors(Words words, int first, int second) {
    factors = {as<Ints>(2 * field(words, first, 4) + 1), as<Ints>(2 * field(words, second, 4) + 1)};
  }
};

// For each group, a word of entries and one of signs and a factor.
struct IQ2XXSGroup : GridGroup<DType::kIQ2_XXS> {
  IQ2XXSGroup(const std::byte* block, int group) : GridGroup(block) {
    const Words entries = word_at(block + sizeof(Halves), 2 * group);
    const Words signs = word_at(block + sizeof(Halves), 2 * group + 1);
    set_factors(signs, 28, 28);
#pragma GCC unroll 4
    for (int octet = 0; octet < 4; ++octet)
      set_octet(octet, field(entries, 8 * octet, 8), even_signs(signs, 7 * octet));
  }
};

// Two words of factors, and for each octet 16 bits with its entry and signs.
struct IQ2XSGroup : GridGroup<DType::kIQ2_XS> {
  IQ2XSGroup(const std::byte* block, int group) : GridGroup(block) {
    const std::byte* words = block + sizeof(Halves);
    set_factors(word_at(words, group / 4), group % 4 * 8, group % 4 * 8 + 4);
#pragma GCC unroll 4
    for (int octet = 0; octet < 4; ++octet) {
      const Words both = word_at(words, 2 + 2 * group + octet / 2) >> (octet % 2 * 16);
      set_octet(octet, field(both, 0, 9), even_signs(both, 9));
    }
  }
};

// Two words of the entries' high bits, two of factors, and for each group a word of entries and one of signs.
struct IQ2SGroup : GridGroup<DType::kIQ2_S> {
  IQ2SGroup(const std::byte* block, int group) : GridGroup(block) {
    const std::byte* words = block + sizeof(Halves);
    set_factors(word_at(words, 2 + group / 4), group % 4 * 8, group % 4 * 8 + 4);
    const Words high = word_at(words, group / 4) >> (group % 4 * 8);
#pragma GCC unroll 4
    for (int octet = 0; octet < 4; ++octet) {
      set_octet(octet, field(word_at(words, 4 + 2 * group), 8 * octet, 8) | field(high, 2 * octet, 2) << 8U,
                word_at(words, 5 + 2 * group) >> (8 * octet));
    }
  }
};

// For each group, a word of signs and a factor, and two of entries.
struct IQ3XXSGroup : GridGroup<DType::kIQ3_XXS> {
  IQ3XXSGroup(const std::byte* block, int group) : GridGroup(block) {
    const std::byte* words = block + sizeof(Halves);
    const Words signs = word_at(words, 3 * group);
    set_factors(signs, 28, 28);
    const auto ranks = [&](int i) { return ranks_of(field(word_at(words, 1 + 3 * group + i / 4), i % 4 * 8, 8)); };
#pragma GCC unroll 4
    for (int octet = 0; octet < 4; ++octet)
      set_octet(octet, ranks(2 * octet), ranks(2 * octet + 1), even_signs(signs, 7 * octet));
  }
};

// A word of factors, two of the entries' ninth bits, and for each group a word of signs and two of entries.
struct IQ3SGroup : GridGroup<DType::kIQ3_S> {
  IQ3SGroup(const std::byte* block, int group) : GridGroup(block) {
    const std::byte* words = block + sizeof(Halves);
    set_factors(word_at(words, 0), 4 * group, 4 * group);
    const Words high = word_at(words, 1 + group / 4) >> (group % 4 * 8);
    const auto ranks = [&](int i) {
      return ranks_of(field(word_at(words, 4 + 3 * group + i / 4), i % 4 * 8, 8) | field(high, i, 1) << 8U);
    };
#pragma GCC unroll 4
    for (int octet = 0; octet < 4; ++octet) {
      set_octet(octet, ranks(2 * octet), ranks(2 * octet + 1), word_at(words, 3 + 3 * group) >> (8 * octet));
    }
  }
};

}  // namespace
}  // namespace outrider::kernels::cpu
