// What a warp does with its finished sums: joining the parts of a shared tile, and writing the output.
#pragma once

#include "kernels/cuda/device/activation.cuh"
#include "kernels/cuda/device/product_schedule.cuh"

namespace outrider::kernels::cuda {

// Leaves this part for the others. If it was the last, returns true with the sum of all parts in `sums`.
template <int kCount>
__device__ __forceinline__ bool join_parts(const ProductParams& p, const Piece& piece, int warp, int lane,
                                           float (&sums)[kCount]) {
  constexpr int kVectors = kCount / 4;
  const int num_spans = p.segments[0].weights.num_spans;
  const int first_block = piece.tile * num_spans / p.spans_per_share;
  const int last_block = ((piece.tile + 1) * num_spans - 1) / p.spans_per_share;
  // Both indices only grow along the shared spans, so their sum names a part.
  const auto part_of = [&](int block) {
    return p.partial_sums + ((block + piece.tile) * kBandStrips + warp) * kVectors * 32 + lane;
  };

  float4* own = part_of(blockIdx.x);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    __stcg(own + i * 32, float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
  }
  __syncwarp();
  uint32_t num_earlier = 0;
  if (lane == 0) num_earlier = count_arrival(p.arrivals + piece.tile * kBandStrips + warp, last_block - first_block);
  if (__shfl_sync(kAllLanes, num_earlier, 0) != last_block - first_block) return false;
  __syncwarp();

#pragma unroll
  for (float& sum : sums) sum = 0;
  constexpr int kPartsAtOnce = kVectors <= 2 ? 4 : kVectors <= 4 ? 2 : 1;  // to have their loads in flight together
  for (int block = first_block; block <= last_block; block += kPartsAtOnce) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      float4 parts[kPartsAtOnce];
#pragma unroll
      for (int j = 0; j < kPartsAtOnce; ++j) {
        parts[j] = j == 0 || block + j <= last_block ? __ldcg(part_of(block + j) + i * 32) : float4{};
      }
#pragma unroll
      for (const float4& part : parts) {
        sums[4 * i] += part.x;
        sums[4 * i + 1] += part.y;
        sums[4 * i + 2] += part.z;
        sums[4 * i + 3] += part.w;
      }
    }
  }
  return true;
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

// `scales` are the row scales of the lane's two weight rows.
template <int kCount>
__device__ __forceinline__ void write_results(const ProductParams& p, const Piece& piece, int warp, int lane,
                                              float2 scales, const float (&sums)[kCount]) {
  const ProductSegment& segment = p.segments[piece.segment];
  const int weight_row = piece.band * kBandRows + warp * kStripRows + lane / 4 * 2;
  const int expert = segment.bias == nullptr ? 0 : piece.stored_band / segment.weights.num_bands;
  const float2 bias = load_bias(segment, expert, weight_row);
  with_writer(segment, weight_row, p.output, p.output_stride, [&](auto* output, auto write) {
    constexpr int kBatch = kCount / 2 < 8 ? kCount / 2 : 8;  // row numbers loaded ahead of the stores that need them
#pragma unroll
    for (int first = 0; first < kCount / 2; first += kBatch) {
      int rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = (first + i) / 2 * 8 + lane % 4 * 2 + i % 2;
        rows[i] = index < piece.num_rows ? piece.first_row + index : -1;
        if (p.experts.pairs != nullptr && rows[i] >= 0) rows[i] = p.experts.pairs[rows[i]];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = (first + i) / 2 * 4 + i % 2;
        if (rows[i] < 0) continue;
        write(output + static_cast<int64_t>(rows[i]) * p.output_stride, fmaf(sums[at], scales.x, bias.x),
              fmaf(sums[at + 2], scales.y, bias.y));
      }
    }
  });
}

}  // namespace outrider::kernels::cuda
