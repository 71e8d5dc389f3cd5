// A strip (16 rows of one block) in each format: where its fields lie, and how a lane unpacks its tensor-core operands.
//
// A strip is read in chunks of 64 columns, each four products' (steps') worth. With g = lane / 4, a lane holds the
// strip's rows 2g and 2g + 1 (the operand's rows g and g + 8), so its two results are neighbours in the output, or a
// gate and its up. A chunk gives it 16 pairs: pair 4s + 2j + h is row 2g + h, columns 16s + 8j + 2(lane % 4) and the
// next. A pair's two codes sit at the same place in the two halves of a word. Scales come in pairs too, a half for each
// of the two rows.
//
// A masked code is used as it is, as a subnormal FP16 number, code * 2^-24, so that one fused multiply-add makes the
// weight. Each row's stored scales are multiplied by a power of two to make up for that, and
// PackedSegment::row_scales undoes the rest.
#pragma once

#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/packed_matrix.h"

namespace outrider::kernels::cuda {

inline constexpr int kChunkColumns = 64;
inline constexpr int kChunkSteps = 4;
using StepOperands = uint32_t[4];

inline constexpr uint32_t kBothHalves = 0x00010001U;

__device__ __forceinline__ uint32_t word_of(uint4 vector, int i) {
  return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
}

// Value i of the eight pairs of 6-bit numbers in three words.
__device__ __forceinline__ uint32_t six_bit_pair(uint32_t w0, uint32_t w1, uint32_t w2, int i) {
  const uint32_t word = i % 3 == 0 ? w0 : i % 3 == 1 ? w1 : w2;
  if (i < 6) return (word >> (i / 3 * 6)) & (0x3F * kBothHalves);
  return ((word >> 12) & (0x0F * kBothHalves)) | ((w2 >> (i == 6 ? 8 : 10)) & (0x30 * kBothHalves));
}

// A pair of integers below 1,024 as FP16.
__device__ __forceinline__ __half2 integers_to_halves(uint32_t pair) {
  return __hsub2(as_halves(pair | (0x6400 * kBothHalves)), __float2half2_rn(1024));
}

// The subnormal FP16 numbers -first * 2^-24 and -second * 2^-24.
__device__ __forceinline__ __half2 negated_codes(uint32_t first, uint32_t second) {
  return as_halves(0x8000 * kBothHalves | first | second << 16);
}

// codes * scale + offset, with the scale and offset of row `h` of the two.
__device__ __forceinline__ uint32_t weigh(uint32_t codes, __half2 scales, __half2 offsets, int h) {
  return as_bits(h == 0 ? __hfma2(as_halves(codes), __low2half2(scales), __low2half2(offsets))
                        : __hfma2(as_halves(codes), __high2half2(scales), __high2half2(offsets)));
}

// In the 4-bit planes, word s of a lane's vector has pair 4s + i in nibble i of each half. The second row's codes are
// masked where they lie, which makes them 16 times as large; its row scale allows for that.
__device__ __forceinline__ uint32_t nibble_pair(uint32_t word, int i) {
  return (word >> (i / 2 * 8)) & ((i % 2 == 0 ? 0x0F : 0xF0) * kBothHalves);
}

struct NoHeader {};

// load_header reads what a lane needs for the whole strip, load_chunk what it needs for one chunk, and unpack makes
// one step's operands of the two.
template <WeightFormat kFormat>
struct Strip;

// Q4_K and Q5_K: weight = d * scale * code - dmin * minimum, with a 6-bit scale and minimum for every 32 columns.
template <bool kFiveBits>
struct AffineStrip {
  static constexpr int kCodes = 0;        // [chunk][lane] 16 bytes
  static constexpr int kHeaders = 2048;   // [g] {d, three words of scales}, then [g] {-dmin, three words of minima}
  static constexpr int kHighBits = 2304;  // [chunk][lane] 4 bytes

  struct Header {
    uint4 scales;
    uint4 minima;
  };

  // Of the fifth bit of the chunk's pair `pair`, within each half.
  __host__ __device__ static constexpr int high_bit(int pair) { return pair / 2 % 4 + pair / 8 * 8 + pair % 2 * 4; }

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane) {
    return {load<uint4>(strip + kHeaders + lane / 4 * 16), load<uint4>(strip + kHeaders + 128 + lane / 4 * 16)};
  }

  struct Chunk {
    uint4 codes;
    uint32_t high_bits;
  };

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    return {load<uint4>(strip + kCodes + chunk * 512 + lane * 16),
            kFiveBits ? load<uint32_t>(strip + kHighBits + chunk * 128 + lane * 4) : 0};
  }

  __device__ __forceinline__ static void unpack(const Header& header, const Chunk& loaded, int chunk, int step,
                                                StepOperands& operands) {
    const auto [scales, minima] = header;
    const int group = chunk * 2 + step / 2;
    const __half2 scale =
        __hmul2(integers_to_halves(six_bit_pair(scales.y, scales.z, scales.w, group)), as_halves(scales.x));
    const __half2 offset = __hmul2(as_halves(six_bit_pair(minima.y, minima.z, minima.w, group)), as_halves(minima.x));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t codes = nibble_pair(word_of(loaded.codes, step), i);
      if constexpr (kFiveBits) {
        const int shift = high_bit(step * 4 + i / 2 * 2) - 4;
        const uint32_t moved = shift < 0 ? loaded.high_bits << -shift : loaded.high_bits >> shift;
        codes |= moved & ((i % 2 == 0 ? 0x10 : 0x100) * kBothHalves);
      }
      operands[i] = weigh(codes, scale, offset, i % 2);
    }
  }
};

template <>
struct Strip<WeightFormat::kQ4_K> : AffineStrip<false> {};

template <>
struct Strip<WeightFormat::kQ5_K> : AffineStrip<true> {};

// weight = d * scale * (code - 32), with a signed 8-bit scale for every 16 columns.
template <>
struct Strip<WeightFormat::kQ6_K> {
  static constexpr int kCodes = 0;         // [chunk][lane] the first four of six words
  static constexpr int kMoreCodes = 2048;  // [chunk][lane] the other two
  static constexpr int kScales = 3072;     // [chunk][g] two words; byte s % 2 of each half of word s / 2 is scale + 128
  static constexpr int kFactors = 3328;    // [g] d

  using Header = uint32_t;

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane) {
    return load<uint32_t>(strip + kFactors + lane / 4 * 4);
  }

  struct Chunk {
    uint4 first;
    uint2 second;
    uint2 scales;
  };

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    return {load<uint4>(strip + kCodes + chunk * 512 + lane * 16),
            load<uint2>(strip + kMoreCodes + chunk * 256 + lane * 8),
            load<uint2>(strip + kScales + chunk * 64 + lane / 4 * 8)};
  }

  __device__ __forceinline__ static void unpack(Header header, const Chunk& loaded, int, int step,
                                                StepOperands& operands) {
    const auto [first, second, scales] = loaded;
    // Puts each byte under the exponent of 1,024, in one instruction.
    const uint32_t biased = __byte_perm(step < 2 ? scales.x : scales.y, 0x64, step % 2 == 0 ? 0x4240 : 0x4341);
    const __half2 scale = __hmul2(__hsub2(as_halves(biased), __float2half2_rn(1024 + 128)), as_halves(header));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = step % 2 * 4 + i;
      const uint32_t codes =
          step < 2 ? six_bit_pair(first.x, first.y, first.z, pair) : six_bit_pair(first.w, second.x, second.y, pair);
      operands[i] = weigh(codes, scale, __hmul2(scale, negated_codes(32, 32)), i % 2);
    }
  }
};

// Q4_0 and Q8_0: weight = d * (code - the middle code), with a d for every 32 columns.
template <bool kEightBits>
struct SymmetricStrip {
  // [chunk][lane] 16 bytes, or for Q8_0 [chunk][2][lane] 16 bytes with pair 2w + h in byte h of each half of word w.
  static constexpr int kCodes = 0;
  static constexpr int kScales = 2048;  // [chunk][g] two words

  using Header = NoHeader;

  __device__ __forceinline__ static Header load_header(const std::byte*, int) { return {}; }

  struct Chunk {
    uint4 first;
    uint4 second;
    uint2 scales;
  };

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    const std::byte* codes = strip + kCodes + chunk * (kEightBits ? 1024 : 512) + lane * 16;
    return {load<uint4>(codes), kEightBits ? load<uint4>(codes + 512) : uint4{},
            load<uint2>(strip + kScales + chunk * 64 + lane / 4 * 8)};
  }

  __device__ __forceinline__ static void unpack(Header, const Chunk& loaded, int, int step, StepOperands& operands) {
    const __half2 scale = as_halves(step < 2 ? loaded.scales.x : loaded.scales.y);
    const __half2 offset = __hmul2(scale, kEightBits ? negated_codes(128, 128) : negated_codes(8, 8 * 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bytes = word_of(step < 2 ? loaded.first : loaded.second, step % 2 * 2 + i / 2);
      const uint32_t codes = kEightBits ? __byte_perm(bytes, 0, i % 2 == 0 ? 0x4240 : 0x4341)
                                        : nibble_pair(word_of(loaded.first, step), i);
      operands[i] = weigh(codes, scale, offset, i % 2);
    }
  }
};

template <>
struct Strip<WeightFormat::kQ4_0> : SymmetricStrip<false> {};

template <>
struct Strip<WeightFormat::kQ8_0> : SymmetricStrip<true> {};

// One chunk of ready operands: [s][lane] 16 bytes.
template <>
struct Strip<WeightFormat::kHalf> {
  using Header = NoHeader;

  __device__ __forceinline__ static Header load_header(const std::byte*, int) { return {}; }

  struct Chunk {
    uint4 steps[kChunkSteps];
  };

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int, int lane) {
    const auto* vectors = reinterpret_cast<const uint4*>(strip) + lane;
    return {{vectors[0], vectors[32], vectors[64], vectors[96]}};
  }

  __device__ __forceinline__ static void unpack(Header, const Chunk& loaded, int, int step, StepOperands& operands) {
#pragma unroll
    for (int i = 0; i < 4; ++i) operands[i] = word_of(loaded.steps[step], i);
  }
};

// The column, within a chunk, of the first value of a lane's pair.
__device__ __forceinline__ int pair_column(int pair, int lane) { return pair / 2 * 8 + lane % 4 * 2; }

template <WeightFormat kFormat>
struct FormatTag {
  static constexpr WeightFormat kValue = kFormat;
};

// Calls `body` with the FormatTag of `format`.
template <typename Body>
__device__ __forceinline__ void with_format(WeightFormat format, Body&& body) {
  switch (format) {
    case WeightFormat::kQ4_K:
      return body(FormatTag<WeightFormat::kQ4_K>{});
    case WeightFormat::kQ5_K:
      return body(FormatTag<WeightFormat::kQ5_K>{});
    case WeightFormat::kQ6_K:
      return body(FormatTag<WeightFormat::kQ6_K>{});
    case WeightFormat::kQ4_0:
      return body(FormatTag<WeightFormat::kQ4_0>{});
    case WeightFormat::kQ8_0:
      return body(FormatTag<WeightFormat::kQ8_0>{});
    default:
      return body(FormatTag<WeightFormat::kHalf>{});
  }
}

}  // namespace outrider::kernels::cuda
