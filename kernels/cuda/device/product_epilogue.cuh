// What a warp does with its finished sums: joining the parts of a shared tile, and writing the output.
#pragma once

#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/mail.cuh"
#include "kernels/cuda/device/product_schedule.cuh"
#include "kernels/cuda/device/strip.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

// Where a lane's sums of a block's first piece wait, if that piece does not start its tile.
template <int kVectors>
__device__ __forceinline__ uint4* part_of(const ProductParams& p, int block, int warp, int lane) {
  return p.part_mail + (block * kBandStrips + warp) * kVectors * 32 + lane;
}

template <int kCount>
__device__ __forceinline__ void post_part(const ProductParams& p, int warp, int lane, const float (&sums)[kCount]) {
  uint4* mail = part_of<kCount / 4>(p, blockIdx.x, warp, lane);
#pragma unroll
  for (int i = 0; i < kCount; i += 4) post(mail + i * 8, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
}

// For the block that started `tile`: adds the other blocks' parts in order, and clears their mail.
template <int kCount>
__device__ __forceinline__ void add_parts(const ProductParams& p, int tile, int warp, int lane, float (&sums)[kCount]) {
  constexpr int kVectors = kCount / 4;
  constexpr int kAtOnce = kVectors <= 2 ? 8 : 4;  // vectors, of one part or several
  constexpr int kPartsAtOnce = (kAtOnce + kVectors - 1) / kVectors;
  const int last_block = ((tile + 1) * p.segments[0].weights.num_spans - 1) / p.spans_per_share;
#pragma unroll 1
  for (int block = blockIdx.x + 1; block <= last_block; block += kPartsAtOnce) {
    const uint32_t present = (1U << min((last_block + 1 - block) * kVectors, kAtOnce)) - 1;
#pragma unroll
    for (int first = 0; first < kVectors; first += kAtOnce) {
      const auto address = [&](int i) {
        return part_of<kVectors>(p, block, warp, lane) +
               (i / kVectors * kBandStrips * kVectors + first + i % kVectors) * 32;
      };
      uint4 vectors[kAtOnce];
      receive<float>(vectors, present, address);
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i)
        sums[(4 * first + i) % kCount] += __uint_as_float(word_of(vectors[i / 4], i % 4));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if ((present >> i & 1) != 0) __stcg(address(i), uint4{});
      }
    }
  }
}

// Of an even row of the weights and the next.
__device__ __forceinline__ float2 load_bias(const ProductSegment& segment, int expert, int weight_row) {
  if (segment.bias == nullptr || weight_row >= segment.weights.num_rows) return {};
  const float* first = segment.bias + (expert * segment.weights.num_rows + weight_row) * segment.bias_stride;
  return {*first, weight_row + 1 < segment.weights.num_rows ? first[segment.bias_stride] : 0};
}

// Chooses how the results of an even row of the weights and the next are written, and calls
// for_each_row(the output at their column, write). That calls write(address, first, second) for each input row.
template <typename ForEachRow>
__device__ __forceinline__ void with_writer(const ProductSegment& segment, int weight_row, void* output,
                                            int output_stride, ForEachRow for_each_row) {
  if (weight_row >= segment.weights.num_rows) return;
  const bool has_second = weight_row + 1 < segment.weights.num_rows;
  const int column = segment.first_output + (segment.epilogue == Epilogue::kGatePairs ? weight_row / 2 : weight_row);
  const bool aligned = has_second && (column | output_stride) % 2 == 0;
  const Gating gating(segment.activation);
  auto* halves = static_cast<__half*>(output) + column;
  auto* floats = static_cast<float*>(output) + column;
  if (segment.epilogue == Epilogue::kGatePairs && segment.activation == Activation::kSilu) {
    for_each_row(halves, [](__half* at, float gate, float up) { *at = to_half(silu(gate) * up); });
  } else if (segment.epilogue == Epilogue::kGatePairs) {
    for_each_row(halves, [&](__half* at, float gate, float up) { *at = to_half(gating(gate, up)); });
  } else if (segment.epilogue == Epilogue::kAddFloat && aligned) {
    for_each_row(floats, [](float* at, float first, float second) { add_pair(at, first, second); });
  } else if (segment.epilogue == Epilogue::kAddFloat || segment.epilogue == Epilogue::kStoreFloat) {
    const bool adds = segment.epilogue == Epilogue::kAddFloat;
    for_each_row(floats, [&](float* at, float first, float second) {
      at[0] = adds ? at[0] + first : first;
      if (has_second) at[1] = adds ? at[1] + second : second;
    });
  } else if (segment.epilogue == Epilogue::kStoreHalf && aligned) {
    for_each_row(halves, [](__half* at, float first, float second) { store(at, pack_halves(first, second)); });
  } else {
    const bool gate = segment.epilogue == Epilogue::kGateStored;
    for_each_row(halves, [&](__half* at, float first, float second) {
      at[0] = to_half(gate ? gating(__half2float(at[0]), first) : first);
      if (has_second) at[1] = to_half(gate ? gating(__half2float(at[1]), second) : second);
    });
  }
}

// Writes one warp's sums of a piece.
class ResultWriter {
 public:
  // `pairs` is null for a dense product. `scales` are the row scales of the lane's two weight rows.
  __device__ __forceinline__ ResultWriter(const ProductParams& p, const Piece& piece, const int* pairs, int warp,
                                          int lane, float2 scales)
      : p_(p),
        piece_(piece),
        segment_(p.segments[piece.segment]),
        pairs_(pairs),
        warp_(warp),
        lane_(lane),
        scales_(scales),
        bias_(load_bias(segment_, segment_.bias == nullptr ? 0 : piece.stored_band / segment_.weights.num_bands,
                        weight_row())) {}

  template <int kCount>
  __device__ __forceinline__ void write(const float (&sums)[kCount]) const {
    with_writer(segment_, weight_row(), output(), stride(), [&](auto* column, auto write_pair) {
      constexpr int kBatch = kCount / 2 < 8 ? kCount / 2 : 8;  // row numbers loaded ahead of the stores that need them
#pragma unroll
      for (int first = 0; first < kCount / 2; first += kBatch) {
        int rows[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) rows[i] = output_row(tile_row(first + i));
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const float2 pair = result(sums, first + i);
          if (rows[i] >= 0) write_pair(column + static_cast<int64_t>(rows[i]) * stride(), pair.x, pair.y);
        }
      }
    });
  }

  // The same by a whole warpgroup. A warp has only 16 or 32 bytes of a row of halves, and such stores are slow, so
  // the four warps join theirs in shared memory.
  template <int kCount>
  __device__ __forceinline__ void write_staged(const float (&sums)[kCount], std::byte* buffers) const {
    const bool is_whole = first_group_row() + kGroupRows <= segment_.weights.num_rows;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(output()) / 2 | segment_.first_output | stride()) % 8 == 0;
    if (is_whole && is_aligned && segment_.epilogue == Epilogue::kStoreHalf) {
      stage(sums, buffers, [](float2 pair) { return pack_halves(pair.x, pair.y); });
    } else if (is_whole && is_aligned && segment_.epilogue == Epilogue::kGatePairs &&
               segment_.activation == Activation::kSilu) {
      stage(sums, buffers, [](float2 pair) { return to_half(silu(pair.x) * pair.y); });
    } else {
      write(sums);
    }
  }

 private:
  static constexpr int kGroupRows = kBandRows / 2;  // of the weights

  __device__ __forceinline__ int weight_row() const {
    return piece_.band * kBandRows + warp_ * kStripRows + lane_ / 4 * 2;
  }
  __device__ __forceinline__ int first_group_row() const { return piece_.band * kBandRows + warp_ / 4 * kGroupRows; }
  __device__ __forceinline__ bool is_down() const { return pairs_ != nullptr && piece_.segment >= kDownSegment; }
  __device__ __forceinline__ void* output() const { return is_down() ? p_.down_output : p_.output; }
  __device__ __forceinline__ int stride() const { return is_down() ? p_.down_stride : p_.output_stride; }

  // Of the lane's i-th pair of results.
  __device__ __forceinline__ int tile_row(int i) const { return i / 2 * 8 + lane_ % 4 * 2 + i % 2; }
  template <int kCount>
  __device__ __forceinline__ float2 result(const float (&sums)[kCount], int i) const {
    const int at = i / 2 * 4 + i % 2;
    return {fmaf(sums[at], scales_.x, bias_.x), fmaf(sums[at + 2], scales_.y, bias_.y)};
  }

  // Or -1 past the piece's end.
  __device__ __forceinline__ int output_row(int row_in_tile) const {
    if (row_in_tile >= piece_.num_rows) return -1;
    return pairs_ != nullptr ? pairs_[row_in_tile] : piece_.first_row + row_in_tile;
  }

  // `finish` makes one or two halves of a pair of results.
  template <int kCount, typename Finish>
  __device__ __forceinline__ void stage(const float (&sums)[kCount], std::byte* buffers, Finish finish) const {
    constexpr int kPairBytes = sizeof(finish(float2{}));
    constexpr int kRowVectors = kGroupRows / 2 * kPairBytes / 16;
    constexpr int kRowBytes = (kRowVectors + 1) * 16;
    constexpr int kRowsAtOnce = 128 / kRowVectors;
    const int group = warp_ / 4;
    const int thread = warp_ % 4 * 32 + lane_;
    std::byte* columns = static_cast<std::byte*>(output()) + segment_.first_output * sizeof(__half) +
                         first_group_row() / 2 * kPairBytes + thread % kRowVectors * 16;
    sync_warpgroup();
#pragma unroll
    for (int first = 0; first < 2 * kCount; first += kStagedRows) {
      if (first >= piece_.num_rows) break;
      std::byte* buffer = buffers + (2 * group + first / kStagedRows % 2) * kStagedBytes;
#pragma unroll
      for (int i = 0; i < kStagedRows / 4; ++i) {
        store(buffer + tile_row(i) * kRowBytes + thread / 4 * kPairBytes, finish(result(sums, first / 4 + i)));
      }
      sync_warpgroup();
#pragma unroll
      for (int i = 0; i < kStagedRows / kRowsAtOnce; ++i) {
        const int row_in_buffer = i * kRowsAtOnce + thread / kRowVectors;
        const auto vector = load<uint4>(buffer + row_in_buffer * kRowBytes + thread % kRowVectors * 16);
        const int64_t row = output_row(first + row_in_buffer);
        if (row >= 0) store(columns + row * stride() * sizeof(__half), vector);
      }
    }
  }

  const ProductParams& p_;
  const Piece& piece_;
  const ProductSegment& segment_;
  const int* pairs_;
  int warp_;
  int lane_;
  float2 scales_;
  float2 bias_;
};

}  // namespace outrider::kernels::cuda
