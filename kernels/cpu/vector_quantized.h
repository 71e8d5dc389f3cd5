// Products with quantised matrices, for vector_kernels.cpp.
//
// Each lane works on an output of its own, so nothing is ever summed across lanes. A group of weights is unpacked into
// registers once and then meets every row of the tile, whose sums stay in memory: one loop serves any number of rows.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vector_dots.h"
#include "kernels/cpu/vector_kernels.h"

namespace outrider::kernels::cpu {
namespace {

inline void quantize(const float* values, int num_groups, InputGroup* groups) {
  for (InputGroup* group = groups; group != groups + num_groups; ++group, values += kGroupValues) {
    // Integers order magnitudes as floats do, and unlike them do not lose a NaN.
    int32_t largest = 0;
    for (int i = 0; i < kGroupValues; ++i) {
      const int32_t magnitude = as<int32_t>(values[i]) & INT32_MAX;
      largest = magnitude > largest ? magnitude : largest;
    }
    const float scale = as<float>(largest) / 127;
    const float inverse = scale > 0x1p-120F ? 1 / scale : 0;
    int8_t codes[kGroupValues];
    for (int i = 0; i < kGroupValues; ++i) codes[i] = static_cast<int8_t>(as<int32_t>(values[i] * inverse + kRounder));
    int16_t sums[2] = {};
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < 16; ++i) sums[half] = static_cast<int16_t>(sums[half] + codes[16 * half + i]);
      group->half_sums[half] = sums[half];
    }
    std::memcpy(group->codes, codes, sizeof codes);
    group->scale = scale;
    group->sum = scale * static_cast<float>(sums[0] + sums[1]);
  }
}

inline Words word_at(const std::byte* words, int index) { return load<Words>(words + ptrdiff_t{index} * kVectorBytes); }

// Where word `index` of a run of eight words of nibbles lies, when the first run alternates with words of high bits.
constexpr int paired_word(int run, int index) { return run == 0 ? 2 * index : 8 * (run + 1) + index; }

// Bits `first` and up of each byte, as many as the mask has.
inline Words byte_bits(Words words, int first, uint32_t mask) { return (words >> first) & (mask * kEachByte); }

// Each kind of group below is unpacked from a panel's block by its constructor. add_product returns the sums plus the
// group's product with one row's input.

// weight = scale * code - minimum. The products of kWordsPerSum words of codes fit 16 bits.
template <int kWordsPerSum>
struct AffineGroup {
  [[nodiscard]] Floats add_product(const InputGroup& input, Floats sums) const {
    const Ints total = dot_small_codes<kWordsPerSum>(codes, input);
    return multiply_add(to_floats(total), scale * input.scale, multiply_add(negated_minimum, splat(input.sum), sums));
  }

  Words codes[kGroupWords];
  Floats scale;
  Floats negated_minimum;
};

struct Q4_0Group : AffineGroup<8> {
  Q4_0Group(const std::byte* block, int /*group*/) {
    scale = load_f16(block);
    negated_minimum = scale * -8;
    for (int i = 0; i < kGroupWords; ++i) codes[i] = byte_bits(word_at(block + sizeof(Halves), i % 4), i / 4 * 4, 15);
  }
};

// After its two FP16 units, a block has three words of 6-bit factors.
template <bool kHasFifthBit>
struct Q4KOrQ5KGroup : AffineGroup<kHasFifthBit ? 4 : 8> {
  Q4KOrQ5KGroup(const std::byte* block, int group) {
    const auto factor = [&](int kind) {
      const Words first = word_at(block, 1 + kind);
      const Words four =
          group < 4 ? byte_bits(first, 0, 63) : byte_bits(word_at(block, 3), 4 * kind, 15) | byte_bits(first, 2, 48);
      return to_floats((four >> (group % 4 * 8)) & 255U);
    };
    this->scale = load_f16(block) * factor(0);
    this->negated_minimum = -load_f16(block + sizeof(Halves)) * factor(1);
    for (int i = 0; i < kGroupWords; ++i) {
      this->codes[i] = byte_bits(word_at(block, 4 + (kHasFifthBit ? paired_word(group / 2, i) : group / 2 * 8 + i)),
                                 group % 2 * 4, 15);
      if (kHasFifthBit) this->codes[i] |= byte_bits(word_at(block, 4 + 2 * i + 1), group, 1) << 4U;
    }
  }
};

// weight = unit * factor * (code - kMiddle), with a factor for each half of the group.
template <int kMiddle>
struct HalvedGroup {
  [[nodiscard]] Floats add_product(const InputGroup& input, Floats sums) const {
    return multiply_add(to_floats(factors.dot(codes, input)), unit * input.scale, sums);
  }

  Words codes[kGroupWords];
  Floats unit;
  HalfFactors<kMiddle> factors;
};

// After its FP16 unit, a block has four words of factors and then 24 words for each four groups.
struct Q6KGroup : HalvedGroup<32> {
  Q6KGroup(const std::byte* block, int group) {
    unit = load_f16(block);
    const std::byte* words = block + sizeof(Halves);
    const int first_code_word = 4 + group / 4 * 24;
    const int quarter = group % 4;
    for (int i = 0; i < kGroupWords; ++i) {
      const Words low = word_at(words, first_code_word + paired_word(quarter % 2, i));
      const Words high = word_at(words, first_code_word + 2 * i + 1);
      codes[i] = byte_bits(low, quarter / 2 * 4, 15) |
                 byte_bits(quarter < 2 ? high << (4 - 2 * quarter) : high, quarter == 3 ? 2 : 0, 48);
    }
    const auto factor = [&](int half) {
      const Words on_top = word_at(words, group / 2) << (24 - 8 * (group % 2 * 2 + half));
      return as<Ints>(on_top) >> 24;
    };
    factors = {factor(0), factor(1)};
  }
};

// weight = scale * code, with signed codes.
struct SignedGroup {
  [[nodiscard]] Floats add_product(const InputGroup& input, Floats sums) const {
    return multiply_add(to_floats(dot_signed_codes(codes, input)), scale * input.scale, sums);
  }

  Words codes[kGroupWords];
  Floats scale;
};

struct Q8_0Group : SignedGroup {
  Q8_0Group(const std::byte* block, int /*group*/) {
    scale = load_f16(block);
    for (int i = 0; i < kGroupWords; ++i) codes[i] = word_at(block + sizeof(Halves), i);
  }
};

// A copy of the loop for a lone row is no gain: it streamed Q6_K from memory a third slower than this one.
// Unrolling a block's groups makes their shifts constants, which is worth its compile time for the commonest types.
// A group that needs work done once for its whole block is made from a Block, which is made from the block's address.
template <DType kType, typename Group, bool kUnrolls = false, typename Block = const std::byte*>
[[gnu::flatten]] void multiply_quantized(const ProductTile& tile) {
  constexpr DTypeInfo kInfo = dtype_info(kType);
  constexpr int kBlockGroups = kInfo.block_values / kGroupValues;
  constexpr int kBlockBytes = kInfo.block_bytes * kLanes;
  constexpr int kGroupBytes = kBlockBytes / kBlockGroups;
  const int num_rows = tile.num_rows;
  const int num_groups = tile.num_inputs / kGroupValues;
  const std::byte* block = tile.panels;
  for (int panel = 0; panel < tile.num_panels; ++panel) {
    Floats sums[kTileRows];
    for (int row = 0; row < num_rows; ++row) sums[row] = Floats{};
    for (int first_group = 0; first_group < num_groups; first_group += kBlockGroups, block += kBlockBytes) {
      const Block source{block};
      const auto add_group = [&](int group) {
        for (int at = 0; at < kGroupBytes; at += 64)
          __builtin_prefetch(block + (kPrefetchBytes + group * kGroupBytes + at));
        const Group weights(source, group);
        for (int row = 0; row < num_rows; ++row) {
          const auto* inputs = static_cast<const InputGroup*>(tile.rows[row]);
          sums[row] = weights.add_product(inputs[first_group + group], sums[row]);
        }
      };
      if constexpr (kUnrolls) {
#pragma GCC unroll 8
        for (int group = 0; group < kBlockGroups; ++group) add_group(group);
      } else {
#pragma GCC unroll 1
        for (int group = 0; group < kBlockGroups; ++group) add_group(group);
      }
    }
    for (int row = 0; row < num_rows; ++row) store(&tile.result[row * kStripColumns + panel * kLanes], sums[row]);
  }
}

}  // namespace
}  // namespace outrider::kernels::cpu
