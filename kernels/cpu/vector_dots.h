// The whole-number part of a quantised product, for vector_quantized.h: a group's codes, of which each lane has four in
// each word, times one row's codes. Every version is exact, so all give the same numbers.
//
// dot_small_codes<n> takes codes from 0 to 127, of which the products of n words fit 16 bits.
// dot_signed_codes takes any signed bytes.
// HalfFactors<m>::dot_codes takes codes from 0 to 2m - 1, where m is a power of two up to 64, and multiplies each half
// of the group by a factor. dot_middle is the same product for codes that are all m, and dot is their difference.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vector_kernels.h"

namespace outrider::kernels::cpu {
namespace {

constexpr int kGroupWords = kGroupValues / 4;

#if defined(OUTRIDER_ISA_NEON)

inline Ints add_half_group(Ints sums, const Words* codes, const InputGroup& input, ptrdiff_t half) {
  const auto inputs = load<Words>(&input.codes[half * kVectorBytes]);
  sums = add_byte_products<0>(sums, codes[4 * half], inputs);
  sums = add_byte_products<1>(sums, codes[4 * half + 1], inputs);
  sums = add_byte_products<2>(sums, codes[4 * half + 2], inputs);
  return add_byte_products<3>(sums, codes[4 * half + 3], inputs);
}

inline Ints dot_signed_codes(const Words* codes, const InputGroup& input) {
  return add_half_group(add_half_group(Ints{}, codes, input, 0), codes, input, 1);
}

template <int kWordsPerSum>
Ints dot_small_codes(const Words* codes, const InputGroup& input) {
  return dot_signed_codes(codes, input);
}

template <int kMiddle>
class HalfFactors {
 public:
  HalfFactors() = default;
  HalfFactors(Ints first, Ints second) : first_(first), second_(second) {}

  [[nodiscard]] Ints dot(const Words* codes, const InputGroup& input) const {
    const auto half = [&](int index) {
      return add_half_group(Ints{} - kMiddle * input.half_sums[index], codes, input, index);
    };
    return first_ * half(0) + second_ * half(1);
  }
  [[nodiscard]] Ints dot_codes(const Words* codes, const InputGroup& input) const {
    return first_ * add_half_group(Ints{}, codes, input, 0) + second_ * add_half_group(Ints{}, codes, input, 1);
  }
  [[nodiscard]] Ints dot_middle(const InputGroup& input) const {
    return first_ * (kMiddle * input.half_sums[0]) + second_ * (kMiddle * input.half_sums[1]);
  }

 private:
  Ints first_;
  Ints second_;
};

#else

inline Words input_word(const InputGroup& input, int index) { return splat_word(&input.codes[ptrdiff_t{4} * index]); }
inline Ints add_pairs(Shorts values) { return multiply_shorts(values, Shorts{} + 1); }

template <int kCount>
Shorts dot_words(const Words* codes, const InputGroup& input, int first) {
  Shorts sum = multiply_bytes(codes[first], input_word(input, first));
  for (int i = first + 1; i < first + kCount; ++i) sum += multiply_bytes(codes[i], input_word(input, i));
  return sum;
}

inline Ints dot_signed_codes(const Words* codes, const InputGroup& input) {
  Ints total{};
  for (int i = 0; i < kGroupWords; ++i) total += add_pairs(multiply_signed_bytes(codes[i], input_word(input, i)));
  return total;
}

template <int kWordsPerSum>
Ints dot_small_codes(const Words* codes, const InputGroup& input) {
  Ints total{};
  for (int i = 0; i < kGroupWords; i += kWordsPerSum) total += add_pairs(dot_words<kWordsPerSum>(codes, input, i));
  return total;
}

template <int kMiddle>
class HalfFactors {
 public:
  HalfFactors() = default;
  HalfFactors(Ints first, Ints second)
      : twice_{pair(first, first), pair(second, second)}, offsets_(pair(first, second) * int16_t{kMiddle}) {}

  [[nodiscard]] Ints dot(const Words* codes, const InputGroup& input) const {
    return dot_codes(codes, input) - dot_middle(input);
  }
  [[nodiscard]] Ints dot_codes(const Words* codes, const InputGroup& input) const {
    constexpr int kWords = kMiddle < 16 ? 4 : 64 / kMiddle;  // of one half, whose products fit 16 bits
    Ints total{};
    for (int i = 0; i < kGroupWords; i += kWords)
      total += multiply_shorts(dot_words<kWords>(codes, input, i), twice_[i / 4]);
    return total;
  }
  [[nodiscard]] Ints dot_middle(const InputGroup& input) const {
    return multiply_shorts(offsets_, as<Shorts>(splat_word(input.half_sums)));
  }

 private:
  static Shorts pair(Ints low, Ints high) {
    return as<Shorts>((as<Words>(low) & 0xFFFFU) | ((as<Words>(high) & 0xFFFFU) << 16U));
  }

  Shorts twice_[2];  // a half's factor in both of a lane's shorts
  Shorts offsets_;   // kMiddle times each half's factor
};

#endif

}  // namespace
}  // namespace outrider::kernels::cpu
