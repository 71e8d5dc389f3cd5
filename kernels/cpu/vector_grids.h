// The groups of the IQ2 and IQ3 types, for multiply_quantized. packed_matrix.cpp has their words' order.
#pragma once

#include "kernels/cpu/vector_coded.h"

namespace outrider::kernels::cpu {
namespace {

// Each byte has seven signs, and gets an eighth that makes the number of negative weights even.
inline Words with_even_signs(Words sevens) {
  constexpr ByteTable kParities{0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
  return sevens | look_up(kParities, byte_bits(sevens ^ sevens >> 4U, 0, 15));
}

// A group's signs, from a word that starts with seven for each octet.
inline Words unpack_even_signs(Words words) {
  const Words pairs = (words & 0x3FFFU) | (words << 2U & 0x3FFF0000U);
  return with_even_signs((pairs & 0x007F007FU) | (pairs << 1U & 0x7F007F00U));
}

// The even or the odd bytes of `low` as 16-bit indices. Bits 8 and up of each are those of `high`, within kHighBits.
template <int kHighBits>
Words wide_indices(Words low, int parity, Words high) {
  return (low >> (8 * parity) & 0x00FF00FFU) | (high & (((1U << kHighBits) - 1) * 0x01000100U));
}

// The IQ2 and IQ3 types look their entries up in the code book as they go, and so take no more memory than the file.
// No level is as large as kMiddle.
template <DType kType, int kMiddle = 64>
struct GridGroup : HalvedGroup<kMiddle> {
  explicit GridGroup(const std::byte* block) { this->unit = load_f16(block) * CodedBlock<kType>::kUnitScale; }

  // ranks(i) gives those of word i's four weights, and bit j of `signs` is set if weight j is negative.
  template <typename Ranks>
  void set_words(const Ranks& ranks, Words signs) {
#pragma GCC unroll 8
    for (int i = 0; i < kGroupWords; ++i) set_word(i, ranks(i), signs);
  }
  // The same where ranks(i) has an octet's, in nibbles.
  template <typename Ranks>
  void set_octets(const Ranks& ranks, Words signs) {
#pragma GCC unroll 4
    for (int octet = 0; octet < 4; ++octet) {
      const Words both = ranks(octet);
      set_word(2 * octet, byte_bits(both, 0, 3), signs);
      set_word(2 * octet + 1, byte_bits(both, 4, 3), signs);
    }
  }
  void set_word(int i, Words ranks, Words signs) {
    this->codes[i] = levels_of<kType, kMiddle>(ranks | spread_nibble(~signs, i, 1U << CodedBlock<kType>::kPositiveBit));
  }
  // From the nibbles at these bits.
  void set_factors(Words words, int first, int second) {
    this->factors = {as<Ints>(2 * field(words, first, 4) + 1), as<Ints>(2 * field(words, second, 4) + 1)};
  }

  static constexpr const uint32_t* kBook = kGrids.entries + first_grid_entry(kType);
};

// For each group, a word of entries and one of signs and a factor.
struct IQ2XXSGroup : GridGroup<DType::kIQ2_XXS> {
  IQ2XXSGroup(const std::byte* block, int group) : GridGroup(block) {
    const std::byte* entries = block + sizeof(Halves) + ptrdiff_t{2} * group * kVectorBytes;
    const Words signs = word_at(entries, 1);
    set_factors(signs, 28, 28);
    set_octets([&](int octet) { return gather<uint8_t>(kBook, entries, octet); }, unpack_even_signs(signs));
  }
};

// Where entries are wider than a byte, a whole block's are first widened to 16 bits. Done group by group, the loads of
// single indices would wait for the stores of their vectors.
constexpr int kGridGroups = 8;

// Two words of factors, and for each octet 16 bits with its entry and signs.
struct IQ2XSBlock {
  explicit IQ2XSBlock(const std::byte* block) : start(block), words(block + sizeof(Halves)) {
    for (int i = 0; i < 2 * kGridGroups; ++i) entries[i / 2][i % 2] = word_at(words, 2 + i) & 0x01FF01FFU;
  }

  const std::byte* start;
  const std::byte* words;
  Words entries[kGridGroups][2];  // [group][octet / 2]
};

struct IQ2XSGroup : GridGroup<DType::kIQ2_XS> {
  IQ2XSGroup(const IQ2XSBlock& block, int group) : GridGroup(block.start) {
    set_factors(word_at(block.words, group / 4), group % 4 * 8, group % 4 * 8 + 4);
    const auto two_sevens = [&](int word) {
      const Words both = word_at(block.words, 2 + 2 * group + word);
      return field(both, 9, 7) | (both >> 17U & 0x7F00U);
    };
    set_octets([&](int octet) { return gather<uint16_t>(kBook, &block.entries[group][octet / 2], octet % 2); },
               with_even_signs(two_sevens(0) | two_sevens(1) << 16U));
  }
};

// Two words of the entries' high bits, two of factors, and for each group a word of entries and one of signs.
struct IQ2SBlock {
  explicit IQ2SBlock(const std::byte* block) : start(block), words(block + sizeof(Halves)) {
    for (int group = 0; group < kGridGroups; ++group) {
      const Words eight = field(word_at(words, group / 4), group % 4 * 8, 8);
      const Words high = eight | eight << 12U;  // an entry's bits now lie 16 above those of the last but one
      for (int parity = 0; parity < 2; ++parity) {
        entries[group][parity] = wide_indices<2>(word_at(words, 4 + 2 * group), parity, high << (8 - 2 * parity));
      }
    }
  }

  const std::byte* start;
  const std::byte* words;
  Words entries[kGridGroups][2];  // [group][octet % 2]
};

struct IQ2SGroup : GridGroup<DType::kIQ2_S> {
  IQ2SGroup(const IQ2SBlock& block, int group) : GridGroup(block.start) {
    set_factors(word_at(block.words, 2 + group / 4), group % 4 * 8, group % 4 * 8 + 4);
    set_octets([&](int octet) { return gather<uint16_t>(kBook, &block.entries[group][octet % 2], octet / 2); },
               word_at(block.words, 5 + 2 * group));
  }
};

// For each group, a word of signs and a factor, and two of entries.
struct IQ3XXSGroup : GridGroup<DType::kIQ3_XXS> {
  IQ3XXSGroup(const std::byte* block, int group) : GridGroup(block) {
    const std::byte* words = block + sizeof(Halves) + ptrdiff_t{3} * group * kVectorBytes;
    const Words signs = word_at(words, 0);
    set_factors(signs, 28, 28);
    set_words([&](ptrdiff_t i) { return gather<uint8_t>(kBook, words + (1 + i / 4) * kVectorBytes, i % 4); },
              unpack_even_signs(signs));
  }
};

// A word of factors, two of the entries' ninth bits, and for each group a word of signs and two of entries.
struct IQ3SBlock {
  explicit IQ3SBlock(const std::byte* block) : start(block), words(block + sizeof(Halves)) {
    for (int group = 0; group < kGridGroups; ++group) {
      const Words eight = field(word_at(words, 1 + group / 4), group % 4 * 8, 8);
      const Words high = eight | eight << 14U;  // an entry's bit now lies 16 above that of the last but one
      for (int i = 0; i < 4; ++i) {
        const Words low = word_at(words, 4 + 3 * group + i / 2);
        entries[group][i / 2][i % 2] = wide_indices<1>(low, i % 2, high << (8 - i / 2 * 4 - i % 2));
      }
    }
  }

  const std::byte* start;
  const std::byte* words;
  Words entries[kGridGroups][2][2];  // [group][entry / 4][entry % 2]
};

struct IQ3SGroup : GridGroup<DType::kIQ3_S, 16> {
  IQ3SGroup(const IQ3SBlock& block, int group) : GridGroup(block.start) {
    set_factors(word_at(block.words, 0), 4 * group, 4 * group);
    set_words([&](int i) { return gather<uint16_t>(kBook, &block.entries[group][i / 4][i % 2], i % 4 / 2); },
              word_at(block.words, 3 + 3 * group));
  }
};

}  // namespace
}  // namespace outrider::kernels::cpu
