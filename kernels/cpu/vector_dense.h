// Products of FP32 rows with unquantised values, for vector_kernels.cpp: float matrices, keys and values.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vector_kernels.h"

namespace outrider::kernels::cpu {
namespace {

constexpr int kDenseColumns = 2 * kLanes;

// c[rows][kDenseColumns] += a[rows][depth] * b[depth][kDenseColumns], with every sum taken in order of depth.
struct DenseProduct {
  const void* const* a_rows;
  int num_rows;
  int depth;
  const std::byte* b[2];  // a vector's worth of columns each
  ptrdiff_t b_stride_bytes;
  float* c;
  ptrdiff_t c_stride;
};

template <DType kType>
Floats load_as_floats(const std::byte* at) {
  if (kType == DType::kF32) return load<Floats>(at);
  return kType == DType::kF16 ? load_f16(at) : as<Floats>(load_halves(at) << 16U);
}

template <DType kType, bool kPrefetches, int kRows>
void accumulate_rows(const DenseProduct& product, int first_row) {
  const float* a[kRows];
  Floats left[kRows];
  Floats right[kRows];
  float* c = product.c + first_row * product.c_stride;
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    a[row] = static_cast<const float*>(product.a_rows[first_row + row]);
    left[row] = load<Floats>(c + row * product.c_stride);
    right[row] = load<Floats>(c + row * product.c_stride + kLanes);
  }
  for (ptrdiff_t i = 0; i < product.depth; ++i) {
    const std::byte* b[] = {product.b[0] + i * product.b_stride_bytes, product.b[1] + i * product.b_stride_bytes};
    if (kPrefetches) {
      __builtin_prefetch(b[0] + kPrefetchBytes / 2);
      __builtin_prefetch(b[1] + kPrefetchBytes / 2);
    }
    const Floats b_left = load_as_floats<kType>(b[0]);
    const Floats b_right = load_as_floats<kType>(b[1]);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      left[row] = multiply_add(splat(a[row][i]), b_left, left[row]);
      right[row] = multiply_add(splat(a[row][i]), b_right, right[row]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    store(c + row * product.c_stride, left[row]);
    store(c + row * product.c_stride + kLanes, right[row]);
  }
}

// Six rows fill sixteen registers. Fewer than four leave the multipliers waiting, so eight go as two fours.
template <DType kType, bool kPrefetches>
void accumulate(const DenseProduct& product) {
  const int num_rows = product.num_rows;
  int row = 0;
  for (; row + 6 <= num_rows && num_rows - row != 8; row += 6) accumulate_rows<kType, kPrefetches, 6>(product, row);
  for (; row + 4 <= num_rows; row += 4) accumulate_rows<kType, kPrefetches, 4>(product, row);
  for (; row + 2 <= num_rows; row += 2) accumulate_rows<kType, kPrefetches, 2>(product, row);
  if (row < num_rows) accumulate_rows<kType, kPrefetches, 1>(product, row);
}

template <DType kType>
void multiply_dense(const ProductTile& tile) {
  constexpr ptrdiff_t kStrideBytes = ptrdiff_t{dtype_info(kType).block_bytes} * kLanes;
  const ptrdiff_t panel_bytes = kStrideBytes * tile.num_inputs;
  std::memset(tile.result, 0, sizeof(float) * kStripColumns * tile.num_rows);
  for (ptrdiff_t panel = 0; panel < tile.num_panels; panel += 2) {
    const std::byte* left = tile.panels + panel * panel_bytes;
    const std::byte* right = panel + 1 < tile.num_panels ? left + panel_bytes : left;
    accumulate<kType, true>({tile.rows,
                             tile.num_rows,
                             tile.num_inputs,
                             {left, right},
                             kStrideBytes,
                             tile.result + panel * kLanes,
                             kStripColumns});
  }
}

}  // namespace
}  // namespace outrider::kernels::cpu
