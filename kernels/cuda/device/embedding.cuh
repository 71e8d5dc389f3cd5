// Looking up a row of a packed matrix.
#pragma once

#include "kernels/cuda/device/weight_formats.cuh"

namespace outrider::kernels::cuda {

// Calls write(column, two values) for the row's even columns below `width`, sharing its blocks among `num_warps` warps.
// A warp unpacks the row's strip as a product would, and keeps one row of the 16. That spares a second copy of a table
// that is also the output head.
template <typename Write>
__device__ __forceinline__ void look_up_row(const PackedSegment& table, int row, int width, int warp, int num_warps,
                                            Write write) {
  const int lane = threadIdx.x % 32;
  if (lane / 4 != row % kStripRows / 2) return;
  const float scale = table.row_scales[row];
  with_format(table.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::kValue;
    constexpr int kBlockChunks = block_columns(kFormat) / kChunkColumns;
    for (int block = warp; block * block_columns(kFormat) < width; block += num_warps) {
      const std::byte* strip =
          table.block(row / kBandRows, block) + row % kBandRows / kStripRows * strip_bytes_of<kFormat>(table);
      const auto header = Strip<kFormat>::load_header(strip, lane, table);
#pragma unroll
      for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
        const auto loaded = Strip<kFormat>::load_chunk(strip, chunk, lane);
#pragma unroll
        for (int pair = 0; pair < 16; pair += 2) {
          StepOperands operands;
          Strip<kFormat>::unpack(header, loaded, chunk, pair / 4, operands);
          const int column = (block * kBlockChunks + chunk) * kChunkColumns + pair_column(pair, lane);
          const float2 values = unpack_halves(row % 2 == 0 ? operands[pair % 4] : operands[pair % 4 + 1]);
          if (column < width) write(column, float2{values.x * scale, values.y * scale});
        }
      }
    }
  });
}

}  // namespace outrider::kernels::cuda
