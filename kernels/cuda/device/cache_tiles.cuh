// A page's keys or values for one KV head, up to 256 columns at a time, in each type of cache.
//
// An FP16 tile is as the tensor cores read it. So is a BF16 one: its values are rounded to BF16, and kept as the FP16
// operands that they would become. A quantised tile has the codes of each vector of 8 values where the FP16 tile has
// the vector, and then an FP16 scale for every four vectors; swizzling keeps those four together.
#pragma once

#include <cuda_bf16.h>

#include "kernels/cache_types.h"
#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/device/tiles.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kMaxTileColumns = 256;
inline constexpr int kBlockVectors = kCacheBlockValues / 8;

__host__ __device__ constexpr int cached_codes_bytes(DType type, int num_columns) {
  return kTileRows * num_columns / 8 * (type == DType::kQ8_0 ? 8 : type == DType::kQ4_0 ? 4 : 16);
}

__host__ __device__ constexpr int cached_tile_bytes(DType type, int num_columns) {
  const int scales_bytes = is_quantized_cache(type) ? 2 * kTileRows * num_columns / kCacheBlockValues : 0;
  return cached_codes_bytes(type, num_columns) + scales_bytes;
}

// A page's stale rows are later multiplied by zero weights, so a NaN here would reach other sequences.
__device__ __forceinline__ void round_for_cache(DType type, float (&values)[8]) {
#pragma unroll
  for (float& value : values) value = isnan(value) ? 0 : value;
  if (type != DType::kBF16) return;
#pragma unroll
  for (float& value : values) value = __bfloat162float(__float2bfloat16_rn(value));
}

// A lane's 8 values of a head, as the cache holds them. A whole warp makes them together.
class CachedVector {
 public:
  __device__ __forceinline__ CachedVector(DType type, float (&values)[8]) : type_(type) {
    round_for_cache(type, values);
    if (is_quantized_cache(type)) {
      quantize(values);
    } else {
      bits_ = pack_vector(values);
    }
  }

  __device__ __forceinline__ void write(std::byte* tile, int num_columns, int token, int vector) const {
    const int index = tile_offset(token, vector) / 16;
    if (!is_quantized_cache(type_)) return store(tile + 16 * index, bits_);
    if (type_ == DType::kQ8_0) {
      store(tile + 8 * index, uint2{bits_.x, bits_.y});
    } else {
      store(tile + 4 * index, bits_.x);
    }
    if (vector % kBlockVectors == 0)
      store(tile + cached_codes_bytes(type_, num_columns) + index / kBlockVectors * 2, scale_);
  }

 private:
  // Codes are offset to be unsigned. Nibbles i and i + 4 of a word are neighbouring values.
  __device__ __forceinline__ void quantize(const float (&values)[8]) {
    float extreme = 0;
#pragma unroll
    for (const float value : values) extreme = fabsf(value) > fabsf(extreme) ? value : extreme;
#pragma unroll
    for (int distance = 1; distance < kBlockVectors; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, extreme, distance);
      const bool comes_first = (threadIdx.x & distance) != 0;
      if (fabsf(other) > fabsf(extreme) || (comes_first && fabsf(other) == fabsf(extreme))) extreme = other;
    }
    extreme = fminf(fmaxf(extreme, -kMaxQuantizedValue), kMaxQuantizedValue);
    const bool is_q8 = type_ == DType::kQ8_0;
    scale_ = to_half(is_q8 ? fabsf(extreme) / 127 : extreme / -8);
    const float scale = __half2float(scale_);
    const float inverse = scale != 0 ? 1 / scale : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int code = __float2int_rn(values[i] * inverse);
      if (is_q8) {
        (i < 4 ? bits_.x : bits_.y) |= static_cast<uint32_t>(min(max(code, -127), 127) + 128) << (i % 4 * 8);
      } else {
        bits_.x |= static_cast<uint32_t>(min(max(code, -8), 7) + 8) << (i / 2 * 4 + i % 2 * 16);
      }
    }
  }

  DType type_;
  uint4 bits_{};
  __half scale_{};
};

// A code in the low bits of FP16's 1024 is worth 1024 + code.
template <DType kType>
__device__ __forceinline__ uint4 expand_vector(uint2 codes, __half scale) {
  constexpr uint32_t kBases = 0x64006400;
  constexpr uint32_t kZeros = kBases + (kType == DType::kQ8_0 ? 0x00800080 : 0x00080008);
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = kType == DType::kQ8_0
                              ? __byte_perm(i < 2 ? codes.x : codes.y, kBases, i % 2 == 0 ? 0x5150 : 0x5352)
                              : (codes.x >> (4 * i) & 0x000F000F) | kBases;
    words[i] = as_bits(__hmul2(__hsub2(as_halves(pair), as_halves(kZeros)), __half2half2(scale)));
  }
  return {words[0], words[1], words[2], words[3]};
}

template <DType kType, int kColumns, int kThreads>
__device__ __forceinline__ void expand_tile_of(uint32_t destination, const std::byte* tile) {
  constexpr int kVectors = kTileRows * kColumns / 8;
  constexpr int kBatch = kVectors >= 4 * kThreads ? 4 : kVectors / kThreads;
  const std::byte* scales = tile + cached_codes_bytes(kType, kColumns);
#pragma unroll 1
  for (int first = threadIdx.x; first < kVectors; first += kBatch * kThreads) {
    uint2 codes[kBatch];
    __half scale[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * kThreads;
      codes[i] = kType == DType::kQ8_0 ? load<uint2>(tile + 8 * index) : uint2{load<uint32_t>(tile + 4 * index), 0};
      scale[i] = load<__half>(scales + index / kBlockVectors * 2);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      store_shared(destination + 16 * (first + i * kThreads), expand_vector<kType>(codes[i], scale[i]));
    }
  }
}

// The whole block turns a quantised tile, in either memory, into an FP16 one in shared memory.
template <int kColumns, int kThreads>
__device__ __forceinline__ void expand_tile(DType type, uint32_t destination, const std::byte* tile) {
  if (type == DType::kQ8_0) {
    expand_tile_of<DType::kQ8_0, kColumns, kThreads>(destination, tile);
  } else {
    expand_tile_of<DType::kQ4_0, kColumns, kThreads>(destination, tile);
  }
}

}  // namespace outrider::kernels::cuda
