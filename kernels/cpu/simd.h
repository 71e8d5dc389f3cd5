// Vectors of the width that this file is being compiled for.
//
// The compiler's own vector types do most of the work, on any processor. Only the multiplications of bytes, which
// Debian's Highway lacks, and a few other operations need intrinsics.
//
// Code that is compiled for one instruction set must never be linked in place of another's. So everything here and in
// the files that use it has internal linkage, and calls no library template that might be left out of line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(OUTRIDER_ISA_AVX2) || defined(OUTRIDER_ISA_AVX512)
#include <immintrin.h>
#elif defined(OUTRIDER_ISA_NEON)
#include <arm_neon.h>
#endif

namespace outrider::kernels::cpu {
namespace {

#if defined(OUTRIDER_ISA_AVX512)
constexpr int kLanes = 16;
#elif defined(OUTRIDER_ISA_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kVectorBytes = 4 * kLanes;
constexpr int kPrefetchBytes = 4096;  // further than the hardware looks, which stops at each page
constexpr uint32_t kEachByte = 0x01010101;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));  // one for each lane
using Bytes = uint8_t __attribute__((vector_size(kLanes)));              // likewise
using WordBytes = uint8_t __attribute__((vector_size(kVectorBytes)));    // four for each lane
using ByteTable = uint8_t __attribute__((vector_size(16)));

template <typename Value>
Value load(const void* at) {
  Value value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

inline void store(float* at, Floats values) { std::memcpy(at, &values, sizeof values); }

template <typename To, typename From>
To as(From from) {
  return __builtin_bit_cast(To, from);
}

inline Floats splat(float value) { return value - Floats{}; }  // unlike adding zero, subtracting it folds away
inline Words splat_word(const void* at) { return load<uint32_t>(at) + Words{}; }
inline Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
inline Floats to_floats(Words values) { return to_floats(as<Ints>(values)); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

// multiply_add(a, b, c) is a * b + c.
// multiply_bytes sums the products of neighbouring bytes, unsigned in `a` and signed in `b`; the sums must fit 16 bits.
// multiply_shorts does the same for signed 16-bit values.
// multiply_signed_bytes takes both as signed; no byte of `b` is -128.
// look_up replaces each byte, which is below 16, by that entry of the table.
// repeat_byte fills each word with its own byte `index`.
#if defined(OUTRIDER_ISA_AVX512)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats load_f16(const void* at) { return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(at)); }
inline Words load_halves(const void* at) { return as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(at))); }
inline Shorts multiply_bytes(Words a, Words b) {
  return as<Shorts>(_mm512_maddubs_epi16(as<__m512i>(a), as<__m512i>(b)));
}
inline Ints multiply_shorts(Shorts a, Shorts b) { return as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b))); }
inline Shorts multiply_signed_bytes(Words a, Words b) {
  const __mmask64 negative = _mm512_movepi8_mask(as<__m512i>(a));
  const __m512i flipped = _mm512_mask_sub_epi8(as<__m512i>(b), negative, __m512i{}, as<__m512i>(b));
  return multiply_bytes(as<Words>(_mm512_abs_epi8(as<__m512i>(a))), as<Words>(flipped));
}
inline Words load_bytes(const void* at) { return as<Words>(_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(at))); }
inline Words look_up(ByteTable table, Words bytes) {
  return as<Words>(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, as<__m128i>(table)), as<__m512i>(bytes)));
}
inline Words repeat_byte(Words words, uint32_t index) {
  constexpr Words kStarts{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
  return as<Words>(_mm512_shuffle_epi8(as<__m512i>(words), as<__m512i>((kStarts + index) * kEachByte)));
}

#elif defined(OUTRIDER_ISA_AVX2)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats load_f16(const void* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }
inline Words load_halves(const void* at) { return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(at))); }
inline Shorts multiply_bytes(Words a, Words b) {
  return as<Shorts>(_mm256_maddubs_epi16(as<__m256i>(a), as<__m256i>(b)));
}
inline Ints multiply_shorts(Shorts a, Shorts b) { return as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b))); }
inline Shorts multiply_signed_bytes(Words a, Words b) {
  return multiply_bytes(as<Words>(_mm256_abs_epi8(as<__m256i>(a))),
                        as<Words>(_mm256_sign_epi8(as<__m256i>(b), as<__m256i>(a))));
}
inline Words load_bytes(const void* at) { return as<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(at))); }
inline Words look_up(ByteTable table, Words bytes) {
  return as<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(as<__m128i>(table)), as<__m256i>(bytes)));
}
inline Words repeat_byte(Words words, uint32_t index) {
  constexpr Words kStarts{0, 4, 8, 12, 0, 4, 8, 12};
  return as<Words>(_mm256_shuffle_epi8(as<__m256i>(words), as<__m256i>((kStarts + index) * kEachByte)));
}

#elif defined(OUTRIDER_ISA_NEON)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats load_f16(const void* at) { return vcvt_f32_f16(load<float16x4_t>(at)); }
inline Words load_halves(const void* at) { return vmovl_u16(load<uint16x4_t>(at)); }
inline Words load_bytes(const void* at) { return __builtin_convertvector(load<Bytes>(at), Words); }
inline Words look_up(ByteTable table, Words bytes) {
  return as<Words>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(bytes)));
}
inline Words repeat_byte(Words words, uint32_t index) {
  return look_up(as<ByteTable>(words), (Words{0, 4, 8, 12} + index) * kEachByte);
}
// In place of the multiplications of bytes: adds to each lane the products of its four signed bytes in `a` with those
// of one word of `b`.
template <int kWord>
Ints add_byte_products(Ints sums, Words a, Words b) {
  return vdotq_laneq_s32(sums, as<int8x16_t>(a), as<int8x16_t>(b), kWord);
}

#else

using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Words load_halves(const void* at) { return __builtin_convertvector(load<Halves>(at), Words); }
inline Floats load_f16(const void* at) {
  const Words bits = load_halves(at);
  const Words magnitude = bits & 0x7FFFU;
  const Words normal = (magnitude << 13U) + ((127U - 15U) << 23U);
  const Words finite = magnitude < 0x0400U ? as<Words>(to_floats(magnitude) * 0x1p-24F) : normal;
  return as<Floats>((magnitude >= 0x7C00U ? normal | 0x7F800000U : finite) | ((bits & 0x8000U) << 16U));
}
inline Shorts even_bytes(Words x) { return as<Shorts>(as<UnsignedShorts>(x) << 8U) >> 8; }
inline Shorts odd_bytes(Words x) { return as<Shorts>(x) >> 8; }
inline Shorts multiply_bytes(Words a, Words b) {
  return (as<Shorts>(a) & 255) * even_bytes(b) + as<Shorts>(as<UnsignedShorts>(a) >> 8U) * odd_bytes(b);
}
inline Ints multiply_shorts(Shorts a, Shorts b) {
  const auto even = [](Shorts x) { return as<Ints>(as<Words>(x) << 16U) >> 16; };
  return even(a) * even(b) + (as<Ints>(a) >> 16) * (as<Ints>(b) >> 16);
}
inline Shorts multiply_signed_bytes(Words a, Words b) {
  return even_bytes(a) * even_bytes(b) + odd_bytes(a) * odd_bytes(b);
}
inline Words load_bytes(const void* at) { return __builtin_convertvector(load<Bytes>(at), Words); }
[[gnu::noinline]] inline Words look_up(ByteTable table, Words bytes) {
  const auto word = [&](uint32_t four) -> uint32_t {
    return table[four & 15U] | table[four >> 8U & 15U] << 8U | table[four >> 16U & 15U] << 16U |
           table[four >> 24U] << 24U;
  };
  return Words{word(bytes[0]), word(bytes[1]), word(bytes[2]), word(bytes[3])};
}
inline Words repeat_byte(Words words, uint32_t index) { return (words >> (8 * index) & 255U) * kEachByte; }

#endif

// Each lane's entry of the table. Its index is field `field` of the lane's word at `words`, read as an array of Index.
// AVX2 has an instruction for this, but on Zen 3 that takes nearly twice as long as these loads.
template <typename Index>
Words gather(const uint32_t* table, const void* words, ptrdiff_t field) {
#if defined(OUTRIDER_ISA_AVX512)
  const Words indices = (load<Words>(words) >> (8 * sizeof(Index) * field)) & ((1U << 8 * sizeof(Index)) - 1);
  return as<Words>(_mm512_mask_i32gather_epi32(__m512i{}, 0xFFFF, as<__m512i>(indices), table, sizeof *table));
#else
  const auto at = [&](ptrdiff_t lane) {
    return table[load<Index>(static_cast<const std::byte*>(words) + 4 * lane + sizeof(Index) * field)];
  };
#if defined(OUTRIDER_ISA_AVX2)
  return Words{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
#else
  return Words{at(0), at(1), at(2), at(3)};
#endif
#endif
}

inline float sum_of_lanes(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

inline float max_of_lanes(Floats values) {
  float largest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = values[lane] > largest ? values[lane] : largest;
  return largest;
}

// Adding it to a small value rounds that to an integer, which the sum's low bits then hold.
constexpr float kRounder = 0x1.8p23F;

// Within 3e-7 of e^x, and exactly 1 at 0. It is 0 below -80, so that no slow subnormal arises, and stops rising at 80.
inline Floats exp(Floats x) {
  constexpr float kLimit = 80;
  const Floats bounded = x > kLimit ? splat(kLimit) : max(splat(-kLimit), x);
  const Floats shifted = multiply_add(bounded, splat(1.44269504F), splat(kRounder));
  const Floats twos = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Floats rest = multiply_add(twos, splat(2.12194440e-4F), multiply_add(twos, splat(-0.693359375F), bounded));
  constexpr float kTaylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1, 1};
  Floats series = splat(1.0F / 720);
  for (const float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  const auto power = as<Floats>((as<Words>(shifted) + 127U) << 23U);
  return x < -kLimit ? Floats{} : series * power;
}

}  // namespace
}  // namespace outrider::kernels::cpu
