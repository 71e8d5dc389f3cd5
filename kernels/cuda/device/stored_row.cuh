// What the rows of every file type share, for repack.cu.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace outrider::kernels::cuda {

// One row in the file's layout.
template <DType kType>
struct StoredRow {
  static constexpr int kBlockValues = dtype_info(kType).block_values;
  static constexpr int kBlockBytes = dtype_info(kType).block_bytes;

  const uint8_t* bytes;
  int num_columns;
  float boost;  // the power of two that its scales are stored with

  __device__ bool is_padding(int column) const { return column >= num_columns; }
  __device__ const uint8_t* block_at(int column) const { return bytes + size_t{kBlockBytes} * (column / kBlockValues); }
};

}  // namespace outrider::kernels::cuda
