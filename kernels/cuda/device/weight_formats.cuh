// A strip in each format: where its fields lie, and how a lane unpacks its tensor-core operands.
#pragma once

#include "kernels/cuda/device/coded_formats.cuh"
#include "kernels/cuda/device/strip.cuh"

namespace outrider::kernels::cuda {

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

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane, const PackedSegment&) {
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
      if constexpr (kFiveBits) codes |= fifth_bit_pair(loaded.high_bits, step, i);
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

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane, const PackedSegment&) {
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

  __device__ __forceinline__ static Header load_header(const std::byte*, int, const PackedSegment&) { return {}; }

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

  __device__ __forceinline__ static Header load_header(const std::byte*, int, const PackedSegment&) { return {}; }

  // Each step loads its own operands. If they are all loaded ahead, ptxas serialises the warpgroup products of every
  // format in the kernel (C7513).
  using Chunk = const uint4*;

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int, int lane) {
    return reinterpret_cast<const uint4*>(strip) + lane;
  }

  __device__ __forceinline__ static void unpack(Header, const Chunk& loaded, int, int step, StepOperands& operands) {
    const uint4 words = loaded[step * 32];
#pragma unroll
    for (int i = 0; i < 4; ++i) operands[i] = word_of(words, i);
  }
};

// The size of the strips of a segment that Strip<kFormat> reads.
template <WeightFormat kFormat>
__device__ __forceinline__ int strip_bytes_of(const PackedSegment& segment) {
  const bool is_wide = kFormat == WeightFormat::kTable4 && segment.format == WeightFormat::kWideTable4;
  return is_wide ? strip_bytes(WeightFormat::kWideTable4) : strip_bytes(kFormat);
}

// Calls `body` with the FormatTag of the Strip that reads `format`. With kUsual, is_usual(format) holds.
template <bool kUsual = false, typename Body>
__device__ __forceinline__ void with_format(WeightFormat format, Body&& body) {
  // A switch reads a table in constant memory, and a miss there takes half a microsecond. So the usual formats are
  // tested one by one, in a way that the compiler cannot merge.
  const auto is = [format](WeightFormat candidate) {
    auto bits = static_cast<int>(format);
    asm volatile("" : "+r"(bits));
    return bits == static_cast<int>(candidate);
  };
  if (is(WeightFormat::kQ4_K)) return body(FormatTag<WeightFormat::kQ4_K>{});
  if (is(WeightFormat::kQ6_K)) return body(FormatTag<WeightFormat::kQ6_K>{});
  if (kUsual || is(WeightFormat::kHalf)) return body(FormatTag<WeightFormat::kHalf>{});
  if (is(WeightFormat::kQ8_0)) return body(FormatTag<WeightFormat::kQ8_0>{});
  if (is(WeightFormat::kMXFP4)) return body(FormatTag<WeightFormat::kMXFP4>{});
  switch (format) {
    case WeightFormat::kQ5_K:
      return body(FormatTag<WeightFormat::kQ5_K>{});
    case WeightFormat::kQ4_0:
      return body(FormatTag<WeightFormat::kQ4_0>{});
    case WeightFormat::kQ5_1:
      return body(FormatTag<WeightFormat::kQ5_1>{});
    case WeightFormat::kQ2_K:
      return body(FormatTag<WeightFormat::kQ2_K>{});
    case WeightFormat::kTable3:
      return body(FormatTag<WeightFormat::kTable3>{});
    default:  // and kWideTable4
      return body(FormatTag<WeightFormat::kTable4>{});
  }
}

}  // namespace outrider::kernels::cuda
