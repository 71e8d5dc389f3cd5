// What the formats of a strip (16 rows of one block) share.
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

// The inverse of six_bit_pair.
__device__ __forceinline__ uint3 pack_six_bit_pairs(const uint32_t* p) {
  constexpr uint32_t kLow = 0x0F * kBothHalves;
  constexpr uint32_t kHigh = 0x30 * kBothHalves;
  return {p[0] | p[3] << 6 | (p[6] & kLow) << 12, p[1] | p[4] << 6 | (p[7] & kLow) << 12,
          p[2] | p[5] << 6 | (p[6] & kHigh) << 8 | (p[7] & kHigh) << 10};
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

// Of the fifth bit of the chunk's pair `pair`, within each half of a word.
__host__ __device__ constexpr int fifth_bit_position(int pair) { return pair / 2 % 4 + pair / 8 * 8 + pair % 2 * 4; }

// The bits that go on top of nibble_pair(the step's word, i).
__device__ __forceinline__ uint32_t fifth_bit_pair(uint32_t high_bits, int step, int i) {
  const int shift = fifth_bit_position(step * 4 + i / 2 * 2) - 4;
  const uint32_t moved = shift < 0 ? high_bits << -shift : high_bits >> shift;
  return moved & ((i % 2 == 0 ? 0x10 : 0x100) * kBothHalves);
}

__device__ __forceinline__ uint32_t pack_fifth_bits(const uint32_t (&pairs)[16]) {
  uint32_t high_bits = 0;
#pragma unroll
  for (int pair = 0; pair < 16; ++pair) high_bits |= ((pairs[pair] >> 4) & kBothHalves) << fifth_bit_position(pair);
  return high_bits;
}

struct NoHeader {};

// load_header reads what a lane needs for the whole strip, load_chunk what it needs for one chunk, and unpack makes
// one step's operands of the two.
template <WeightFormat kFormat>
struct Strip;

// The column, within a chunk, of the first value of a lane's pair.
__device__ __forceinline__ int pair_column(int pair, int lane) { return pair / 2 * 8 + lane % 4 * 2; }

template <WeightFormat kFormat>
struct FormatTag {
  static constexpr WeightFormat kValue = kFormat;
};

}  // namespace outrider::kernels::cuda
