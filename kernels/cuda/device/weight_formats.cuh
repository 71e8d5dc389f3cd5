// A strip (16 rows of one block) in each format: where its fields lie, and how a lane unpacks its tensor-core operands.
//
// A strip is read in chunks of 64 columns, each four products' worth. With g = lane / 4, a lane holds the strip's rows
// 2g and 2g + 1 (the operand's rows g and g + 8), so its two results are neighbours in the output, or a gate and its
// up. A chunk gives it 16 pairs: pair 4s + 2j + h is row 2g + h, columns 16s + 8j + 2(lane % 4) and the next. A pair's
// two codes sit at the same place in the two halves of a word. Scales come in pairs too, a half for each of the two
// rows.
//
// A masked code is used as it is, as a subnormal FP16 number, code * 2^-24, so that one fused multiply-add makes the
// weight. Each row's stored scales are multiplied by a power of two to make up for that, and
// PackedSegment::row_scales undoes the rest.
#pragma once

#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/packed_matrix.h"

namespace outrider::kernels::cuda {

inline constexpr int kChunkColumns = 64;
using ChunkOperands = uint32_t[4][4];

inline constexpr uint32_t kBothHalves = 0x00010001U;

// Value i of the eight pairs of 6-bit numbers in three words.
__device__ __forceinline__ uint32_t six_bit_pair(uint32_t w0, uint32_t w1, uint32_t w2, int i) {
  const uint32_t word = i % 3 == 0 ? w0 : i % 3 == 1 ? w1 : w2;
  if (i < 6) return (word >> (i / 3 * 6)) & (0x3F * kBothHalves);
  return ((word >> 12) & (0x0F * kBothHalves)) | ((w2 >> (i == 6 ? 8 : 10)) & (0x30 * kBothHalves));
}

// A pair of integers below 1,024, less `offset`, as FP16.
__device__ __forceinline__ __half2 integers_to_halves(uint32_t pair, float offset) {
  return __hsub2(as_halves(pair | (0x6400 * kBothHalves)), __float2half2_rn(1024 + offset));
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

  __device__ __forceinline__ static void unpack(const std::byte* strip, const Header& header, int chunk, int lane,
                                                ChunkOperands& operands) {
    const auto vector = load<uint4>(strip + kCodes + chunk * 512 + lane * 16);
    const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
    const uint32_t high_bits = kFiveBits ? load<uint32_t>(strip + kHighBits + chunk * 128 + lane * 4) : 0;
    const auto [scales, minima] = header;
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const int group = chunk * 2 + pair / 8;
      const __half2 scale =
          __hmul2(integers_to_halves(six_bit_pair(scales.y, scales.z, scales.w, group), 0), as_halves(scales.x));
      const __half2 offset = __hmul2(as_halves(six_bit_pair(minima.y, minima.z, minima.w, group)), as_halves(minima.x));
      uint32_t codes = nibble_pair(words[pair / 4], pair % 4);
      if constexpr (kFiveBits) {
        const int shift = high_bit(pair & ~1) - 4;
        codes |=
            (shift < 0 ? high_bits << -shift : high_bits >> shift) & ((pair % 2 == 0 ? 0x10 : 0x100) * kBothHalves);
      }
      operands[pair / 4][pair % 4] = weigh(codes, scale, offset, pair % 2);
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

  __device__ __forceinline__ static void unpack(const std::byte* strip, Header header, int chunk, int lane,
                                                ChunkOperands& operands) {
    const auto first = load<uint4>(strip + kCodes + chunk * 512 + lane * 16);
    const auto second = load<uint2>(strip + kMoreCodes + chunk * 256 + lane * 8);
    const auto scales = load<uint2>(strip + kScales + chunk * 64 + lane / 4 * 8);
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const int step = pair / 4;
      const uint32_t bytes = ((step < 2 ? scales.x : scales.y) >> (step % 2 * 8)) & (0xFF * kBothHalves);
      const __half2 scale = __hmul2(integers_to_halves(bytes, 128), as_halves(header));
      const uint32_t codes = pair < 8 ? six_bit_pair(first.x, first.y, first.z, pair)
                                      : six_bit_pair(first.w, second.x, second.y, pair - 8);
      operands[step][pair % 4] = weigh(codes, scale, __hmul2(scale, negated_codes(32, 32)), pair % 2);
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

  __device__ __forceinline__ static void unpack(const std::byte* strip, Header, int chunk, int lane,
                                                ChunkOperands& operands) {
    const std::byte* codes_at = strip + kCodes + chunk * (kEightBits ? 1024 : 512) + lane * 16;
    const auto first = load<uint4>(codes_at);
    const auto second = kEightBits ? load<uint4>(codes_at + 512) : first;
    const uint32_t words[8] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
    const auto scales = load<uint2>(strip + kScales + chunk * 64 + lane / 4 * 8);
    const __half2 middle = kEightBits ? negated_codes(128, 128) : negated_codes(8, 8 * 16);
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const __half2 scale = as_halves(pair < 8 ? scales.x : scales.y);
      const uint32_t codes = kEightBits ? __byte_perm(words[pair / 2], 0, pair % 2 == 0 ? 0x4240 : 0x4341)
                                        : nibble_pair(words[pair / 4], pair % 4);
      operands[pair / 4][pair % 4] = weigh(codes, scale, __hmul2(scale, middle), pair % 2);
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

  __device__ __forceinline__ static void unpack(const std::byte* strip, Header, int, int lane,
                                                ChunkOperands& operands) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const auto vector = load<uint4>(strip + step * 512 + lane * 16);
      operands[step][0] = vector.x;
      operands[step][1] = vector.y;
      operands[step][2] = vector.z;
      operands[step][3] = vector.w;
    }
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
