// Attention over one page of one KV head, for vector_kernels.cpp.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vector_dense.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/step.h"

namespace outrider::kernels::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();

// A strip of keys or values that are not in FP16 is widened this many rows at a time, which is one block of keys.
constexpr ptrdiff_t kWidenedRows = kGroupValues;
using WidenedRows = float[kWidenedRows][kStripColumns];

void widen_bf16(const std::byte* rows, WidenedRows& widened) {
  for (ptrdiff_t i = 0; i < kWidenedRows * kStripColumns; i += kLanes) {
    store(&widened[i / kStripColumns][i % kStripColumns], load_as_floats<DType::kBF16>(rows + 2 * i));
  }
}

// These two take a row of bytes each, in loops that the compiler turns into vectors.
inline void widen_bytes(const int8_t* __restrict codes, const float* __restrict scales, float* __restrict values) {
#pragma GCC unroll 1
  for (int i = 0; i < kStripColumns; ++i) values[i] = static_cast<float>(codes[i]) * scales[i];
}

template <int kCount>
void widen_nibbles(const uint8_t* __restrict codes, const float* __restrict scales, float* __restrict low,
                   float* __restrict high) {
#pragma GCC unroll 1
  for (int i = 0; i < kCount; ++i) {
    low[i] = static_cast<float>((codes[i] & 15) - 8) * scales[i];
    high[i] = static_cast<float>((codes[i] >> 4) - 8) * scales[i];
  }
}

void widen_keys(const AttentionTile& tile, ptrdiff_t first_row, ptrdiff_t column, WidenedRows& widened) {
  if (tile.key_type == DType::kBF16) {
    return widen_bf16(tile.keys + 2 * strip_offset(first_row, column, tile.head_size), widened);
  }
  const std::byte* block = tile.keys + first_row / kGroupValues * cached_block_bytes(tile.key_type);
  float scales[kStripColumns];
  for (ptrdiff_t i = 0; i < kStripColumns; i += kLanes) store(scales + i, load_f16(block + 2 * (column + i)));
  const std::byte* codes = block + kCachedScalesBytes + column;
  if (tile.key_type == DType::kQ8_0) {
    for (ptrdiff_t row = 0; row < kWidenedRows; ++row) {
      widen_bytes(reinterpret_cast<const int8_t*>(codes + row * kPageTokens), scales, widened[row]);
    }
    return;
  }
  for (ptrdiff_t row = 0; row < kWidenedRows / 2; ++row) {
    widen_nibbles<kStripColumns>(reinterpret_cast<const uint8_t*>(codes + row * kPageTokens), scales, widened[row],
                                 widened[row + kWidenedRows / 2]);
  }
}

void widen_values(const AttentionTile& tile, ptrdiff_t first_row, ptrdiff_t column, WidenedRows& widened) {
  if (tile.value_type == DType::kBF16) {
    return widen_bf16(tile.values + 2 * strip_offset(first_row, column, kPageTokens), widened);
  }
  constexpr int kHalf = kGroupValues / 2;
  const std::byte* block = tile.values + column / kGroupValues * cached_block_bytes(tile.value_type);
  const std::byte* codes = block + kCachedScalesBytes;
  float row_scales[kWidenedRows];
  for (ptrdiff_t i = 0; i < kWidenedRows; i += kLanes) store(row_scales + i, load_f16(block + 2 * (first_row + i)));
  for (ptrdiff_t row = 0; row < kWidenedRows; ++row) {
    float scales[kStripColumns];
    for (ptrdiff_t i = 0; i < kStripColumns; i += kLanes) store(scales + i, splat(row_scales[row]));
    if (tile.value_type == DType::kQ8_0) {
      widen_bytes(reinterpret_cast<const int8_t*>(codes + (first_row + row) * kGroupValues), scales, widened[row]);
    } else {
      widen_nibbles<kHalf>(reinterpret_cast<const uint8_t*>(codes + (first_row + row) * kHalf), scales, widened[row],
                           widened[row] + kHalf);
    }
  }
}

// c[queries][width] += a[queries][depth] * b[depth][width], where b is a page's keys or values.
struct CachedProduct {
  const float* a;
  ptrdiff_t a_stride;
  int num_queries;
  int depth;
  float* c;
  int width;
};

void accumulate_f16(const CachedProduct& product, const std::byte* b, ptrdiff_t b_rows) {
  const void* a_rows[kTileRows];
  for (int query = 0; query < product.num_queries; ++query) a_rows[query] = product.a + query * product.a_stride;
  for (int column = 0; column < product.width; column += kDenseColumns) {
    const std::byte* left = b + sizeof(uint16_t) * strip_offset(0, column, b_rows);
    accumulate<DType::kF16, false>({a_rows,
                                    product.num_queries,
                                    product.depth,
                                    {left, left + sizeof(Halves)},
                                    sizeof(uint16_t) * kStripColumns,
                                    product.c + column,
                                    product.width});
  }
}

void accumulate_widened(const CachedProduct& product, const AttentionTile& tile, decltype(widen_keys)* widen) {
  alignas(64) WidenedRows widened;
  const void* a_rows[kTileRows];
  for (ptrdiff_t row = 0; row < product.depth; row += kWidenedRows) {
    const auto depth = static_cast<int>(product.depth - row < kWidenedRows ? product.depth - row : kWidenedRows);
    for (int i = 0; i < product.num_queries; ++i) a_rows[i] = product.a + i * product.a_stride + row;
    for (int column = 0; column < product.width; column += kDenseColumns) {
      if (column % kStripColumns == 0) widen(tile, row, column, widened);
      const auto* left = reinterpret_cast<const std::byte*>(&widened[0][column % kStripColumns]);
      accumulate<DType::kF32, false>({a_rows,
                                      product.num_queries,
                                      depth,
                                      {left, left + sizeof(Floats)},
                                      sizeof widened[0],
                                      product.c + column,
                                      product.width});
    }
  }
}

// Turns a query's scores for the page into weights. A page that it cannot see changes nothing, not even a last bit.
void update_softmax(const AttentionTile& tile, int query, float* scores) {
  const int start = tile.starts[query] - tile.first_position;
  const int end = tile.ends[query] - tile.first_position;
  if (start >= kPageTokens || end <= 0) {
    std::memset(scores, 0, sizeof(float) * kPageTokens);
    return;
  }
  for (int token = 0; token < start; ++token) scores[token] = -kInfinity;
  for (int token = end; token < kPageTokens; ++token) scores[token] = -kInfinity;
  Floats maxima = splat(tile.largest[query]);
  for (int token = 0; token < kPageTokens; token += kLanes) maxima = max(maxima, load<Floats>(scores + token));
  const float largest = max_of_lanes(maxima);
  if (largest != tile.largest[query]) {
    const float shrink = exp(splat(tile.largest[query] - largest))[0];
    float* sums = tile.sums + ptrdiff_t{query} * tile.value_width;
    for (int i = 0; i < tile.value_width; ++i) sums[i] *= shrink;
    tile.totals[query] *= shrink;
    tile.largest[query] = largest;
  }
  Floats total{};
  for (int token = 0; token < kPageTokens; token += kLanes) {
    const Floats weights = exp(load<Floats>(scores + token) - largest);
    store(scores + token, weights);
    total += weights;
  }
  tile.totals[query] += sum_of_lanes(total);
}

void attend(const AttentionTile& tile) {
  alignas(64) float scores[kTileRows * kPageTokens];
  std::memset(scores, 0, sizeof(float) * kPageTokens * tile.num_queries);
  const CachedProduct scoring{tile.queries, tile.value_width, tile.num_queries, tile.head_size, scores, kPageTokens};
  if (tile.key_type == DType::kF16) {
    accumulate_f16(scoring, tile.keys, tile.head_size);
  } else {
    accumulate_widened(scoring, tile, widen_keys);
  }
  for (int query = 0; query < tile.num_queries; ++query) {
    update_softmax(tile, query, &scores[ptrdiff_t{query} * kPageTokens]);
  }
  // Values past the last query are another sequence's, and might not be finite.
  const int num_visible = tile.ends[tile.num_queries - 1] - tile.first_position;
  const int depth = num_visible < kPageTokens ? num_visible : kPageTokens;
  const CachedProduct weighting{scores, kPageTokens, tile.num_queries, depth, tile.sums, tile.value_width};
  if (tile.value_type == DType::kF16) {
    accumulate_f16(weighting, tile.values, kPageTokens);
  } else {
    accumulate_widened(weighting, tile, widen_values);
  }
}

}  // namespace
}  // namespace outrider::kernels::cpu
