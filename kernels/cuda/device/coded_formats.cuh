// The strips that hold the types of kernels/coded_blocks.h. device/coded_repack.cuh writes them.
#pragma once

#include "kernels/cuda/device/strip.cuh"

namespace outrider::kernels::cuda {

// weight = scale * an E2M1 number, with a power of two for every 32 columns.
//
// With its sign in bit 15 and its magnitude in bits 9 to 11, a code is the FP16 number E2M1 * 2^-14, subnormals and
// all.
template <>
struct Strip<WeightFormat::kMXFP4> {
  static constexpr int kCodes = 0;      // [chunk][lane] a word for each step
  static constexpr int kScales = 2048;  // [g] a word for each chunk; byte k of each half is the top of scale k in FP16

  // How far below those places the bits of a step's pair `i` are stored, within each half.
  __host__ __device__ static constexpr int sign_shift(int i) { return i == 1 ? 3 : i / 2 * (i - 1); }
  __host__ __device__ static constexpr int magnitude_shift(int i) { return 3 * i; }

  using Header = uint4;
  using Chunk = uint4;

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane, const PackedSegment&) {
    return load<uint4>(strip + kScales + lane / 4 * 16);
  }

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    return load<uint4>(strip + kCodes + chunk * 512 + lane * 16);
  }

  __device__ __forceinline__ static void unpack(const Header& header, const Chunk& loaded, int chunk, int step,
                                                StepOperands& operands) {
    const __half2 scale = as_halves(__byte_perm(word_of(header, chunk), 0, step < 2 ? 0x2404 : 0x3414));
    const uint32_t word = word_of(loaded, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // One multiplication makes two shifts. The bits that it scatters elsewhere cause no carry into the mask.
      const uint32_t own_bits = (0x8000 >> sign_shift(i) | 0x0E00 >> magnitude_shift(i)) * kBothHalves;
      const uint32_t moved = sign_shift(i) == magnitude_shift(i)
                                 ? word << sign_shift(i)
                                 : (word & own_bits) * (1U << sign_shift(i) | 1U << magnitude_shift(i));
      const __half2 numbers = as_halves(moved & (0x8E00 * kBothHalves));
      operands[i] = as_bits(__hmul2(numbers, i % 2 == 0 ? __low2half2(scale) : __high2half2(scale)));
    }
  }
};

// weight = scale * code + offset, with five bits for a code, and both in FP16 for every 32 columns.
template <>
struct Strip<WeightFormat::kQ5_1> {
  static constexpr int kCodes = 0;        // [chunk][lane] 16 bytes
  static constexpr int kHighBits = 2048;  // [chunk][lane] 4 bytes
  static constexpr int kScales = 2560;    // [chunk][g] {scale, offset, scale, offset}

  using Header = NoHeader;

  __device__ __forceinline__ static Header load_header(const std::byte*, int, const PackedSegment&) { return {}; }

  struct Chunk {
    uint4 codes;
    uint32_t high_bits;
    uint4 scales;
  };

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    return {load<uint4>(strip + kCodes + chunk * 512 + lane * 16),
            load<uint32_t>(strip + kHighBits + chunk * 128 + lane * 4),
            load<uint4>(strip + kScales + chunk * 128 + lane / 4 * 16)};
  }

  __device__ __forceinline__ static void unpack(Header, const Chunk& loaded, int, int step, StepOperands& operands) {
    const __half2 scale = as_halves(word_of(loaded.scales, step / 2 * 2));
    const __half2 offset = as_halves(word_of(loaded.scales, step / 2 * 2 + 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = nibble_pair(word_of(loaded.codes, step), i) | fifth_bit_pair(loaded.high_bits, step, i);
      operands[i] = weigh(codes, scale, offset, i % 2);
    }
  }
};

// weight = d * scale * code - dmin * minimum, with two bits for a code, and four each for a scale and a minimum for
// every 16 columns. The second row's codes are masked where they lie, which makes them 4 times as large.
template <>
struct Strip<WeightFormat::kQ2_K> {
  static constexpr int kCodes = 0;      // [chunk][lane] two words, each with eight pairs in order
  static constexpr int kScales = 1024;  // [chunk][g] two words; byte s % 2 of each half of word s / 2 is as in the file
  static constexpr int kFactors = 1280;  // [g] {d, -dmin}

  using Header = uint2;

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane, const PackedSegment&) {
    return load<uint2>(strip + kFactors + lane / 4 * 8);
  }

  struct Chunk {
    uint2 codes;
    uint2 scales;
  };

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    return {load<uint2>(strip + kCodes + chunk * 256 + lane * 8),
            load<uint2>(strip + kScales + chunk * 64 + lane / 4 * 8)};
  }

  __device__ __forceinline__ static void unpack(Header header, const Chunk& loaded, int, int step,
                                                StepOperands& operands) {
    const uint32_t both = (step < 2 ? loaded.scales.x : loaded.scales.y) >> (step % 2 * 8);
    const __half2 scale = __hmul2(integers_to_halves(both & (0x0F * kBothHalves)), as_halves(header.x));
    const __half2 offset = __hmul2(as_halves((both >> 4) & (0x0F * kBothHalves)), as_halves(header.y));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = (step < 2 ? loaded.codes.x : loaded.codes.y) >> (step % 2 * 8 + i / 2 * 4);
      operands[i] = weigh(codes & ((i % 2 == 0 ? 0x3 : 0xC) * kBothHalves), scale, offset, i % 2);
    }
  }
};

// ---- Tables ----
//
// weight = scale * the code's level in PackedSegment::levels. A step's eight codes are the nibbles of a word, so that
// one byte permutation looks up four. Nibbles 4j + h and 4j + h + 2 are pair 2j + h.

// Each of the four low nibbles of `nibbles` picks one of eight bytes, or with its top bit set, eight copies of that
// byte's top bit.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t nibbles) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(nibbles));
  return picked;
}

// d * (scale i - 32), of eight 6-bit scales in three words.
__device__ __forceinline__ __half2 signed_scale(uint32_t d, uint3 words, int i) {
  const __half2 biased = as_halves(six_bit_pair(words.x, words.y, words.z, i) | (0x6400 * kBothHalves));
  return __hmul2(__hsub2(biased, __float2half2_rn(1024 + 32)), as_halves(d));
}

// Each byte of `first` and `second` is a level plus 128.
__device__ __forceinline__ void weigh_levels(uint32_t first, uint32_t second, __half2 scale, StepOperands& operands) {
  const __half2 offset = __hmul2(scale, negated_codes(128, 128));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    operands[i] = weigh(__byte_perm(i < 2 ? first : second, 0, i % 2 == 0 ? 0x4240 : 0x4341), scale, offset, i % 2);
  }
}

// Sixteen levels, and a scale for every 32 columns. So that the product is compiled once for both, this reads
// kWideTable4 too, as if it had a d for every 32 columns and scales of 1.
template <>
struct Strip<WeightFormat::kTable4> {
  static constexpr int kCodes = 0;       // [chunk][lane] a word for each step
  static constexpr int kFactors = 2048;  // [g] d, or if wide [8][g]
  static constexpr int kScales = 2080;   // [g] three words, unless wide

  struct Header {
    const std::byte* factors;
    int factor_stride;
    uint3 scales;
    uint4 levels;
  };

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane, const PackedSegment& segment) {
    constexpr uint32_t kOne = (1 + 32) * kBothHalves;
    constexpr uint32_t kOnes[8] = {kOne, kOne, kOne, kOne, kOne, kOne, kOne, kOne};
    const bool is_wide = segment.format == WeightFormat::kWideTable4;
    const auto scales = load<uint3>(strip + kScales + lane / 4 * 12);
    return {strip + kFactors + lane / 4 * 4,
            is_wide ? 32 : 0,
            is_wide ? pack_six_bit_pairs(kOnes) : scales,
            {segment.levels[0], segment.levels[1], segment.levels[2], segment.levels[3]}};
  }

  using Chunk = uint4;

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    return load<uint4>(strip + kCodes + chunk * 512 + lane * 16);
  }

  __device__ __forceinline__ static void unpack(const Header& header, const Chunk& loaded, int chunk, int step,
                                                StepOperands& operands) {
    const uint32_t codes = word_of(loaded, step);
    const uint32_t flipped = codes ^ 0x88888888U;
    // No magnitude has its top bit set, so the half of the table that a code does not mean gives zero.
    const auto four_levels = [&](int shift) {
      return 0x80808080U + pick_bytes(header.levels.z, header.levels.w, flipped >> shift) -
             pick_bytes(header.levels.x, header.levels.y, codes >> shift);
    };
    const int group = chunk * 2 + step / 2;
    const auto d = load<uint32_t>(header.factors + group * header.factor_stride);
    weigh_levels(four_levels(0), four_levels(16), signed_scale(d, header.scales, group), operands);
  }
};

// Eight levels, and a scale for every 16 columns. Of a chunk's three words, each has a step's codes in the low bits of
// its nibbles, and in their top bits one bit of the last step's.
template <>
struct Strip<WeightFormat::kTable3> {
  static constexpr int kCodes = 0;          // [chunk][lane] the first two words
  static constexpr int kMoreCodes = 1024;   // [chunk][lane] the third
  static constexpr int kScales = 1536;      // [g] {d, three words with the first eight scales}
  static constexpr int kMoreScales = 1664;  // [g] three words with the others

  struct Header {
    uint4 first;
    uint3 second;
    uint2 levels;
  };

  __device__ __forceinline__ static Header load_header(const std::byte* strip, int lane, const PackedSegment& segment) {
    return {load<uint4>(strip + kScales + lane / 4 * 16),
            load<uint3>(strip + kMoreScales + lane / 4 * 12),
            {segment.levels[0], segment.levels[1]}};
  }

  using Chunk = uint3;

  __device__ __forceinline__ static Chunk load_chunk(const std::byte* strip, int chunk, int lane) {
    const auto first = load<uint2>(strip + kCodes + chunk * 256 + lane * 8);
    return {first.x, first.y, load<uint32_t>(strip + kMoreCodes + chunk * 128 + lane * 4)};
  }

  __device__ __forceinline__ static void unpack(const Header& header, const Chunk& loaded, int chunk, int step,
                                                StepOperands& operands) {
    const auto [first, second, levels] = header;
    const __half2 scale =
        signed_scale(first.x, chunk < 2 ? uint3{first.y, first.z, first.w} : second, chunk % 2 * 4 + step);
    const uint32_t codes =
        step < 3 ? word_of({loaded.x, loaded.y, loaded.z, 0}, step) & 0x77777777U
                 : (loaded.x >> 3 & 0x11111111U) | (loaded.y >> 2 & 0x22222222U) | (loaded.z >> 1 & 0x44444444U);
    weigh_levels(pick_bytes(levels.x, levels.y, codes), pick_bytes(levels.x, levels.y, codes >> 16), scale, operands);
  }
};

}  // namespace outrider::kernels::cuda
