// What happens to one head of one row before attention. A warp holds the head: 8 values a lane for each of its tiles.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"

namespace outrider::kernels::cuda {

template <int kTiles>
class WarpHead {
 public:
  // `weight` is null for none.
  __device__ __forceinline__ WarpHead(const __half* input, const AttentionOp& op, bool is_normed, const float* weight) {
    float weights[kTiles][8];
    float squares = 0;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const bool has_values = column(tile) < op.shape.head_size;
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[tile][i] = weight != nullptr && has_values ? weight[column(tile) + i] : 1;
      unpack_vector(has_values ? load<uint4>(input + column(tile)) : uint4{}, values[tile]);
      squares += sum_of_squares(values[tile]);
    }
    if (!is_normed) return;
    const float scale = rsqrtf(lanes_sum(squares) / op.shape.head_size + op.epsilon);
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) values[i / 8][i % 8] *= scale * weights[i / 8][i % 8];
  }

  __device__ __forceinline__ static int column(int tile) { return tile * kMaxTileColumns + threadIdx.x % 32 * 8; }

  // `turns` has each pair's cosine and sine, and `unturned` is the warp's own shared memory.
  __device__ __forceinline__ void rotate(const Rope& rope, const float2* turns, float* unturned) {
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float(&own)[8] = values[tile];
      if (column(tile) >= 2 * rope.num_pairs) continue;
      store(unturned + column(tile), float4{own[0], own[1], own[2], own[3]});
      store(unturned + column(tile) + 4, float4{own[4], own[5], own[6], own[7]});
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTiles * 8; ++i) {
      const int at = column(i / 8) + i % 8;
      if (at >= 2 * rope.num_pairs) continue;
      const bool is_second = rope.adjacent_pairs ? i % 2 == 1 : at >= rope.num_pairs;
      const int distance = rope.adjacent_pairs ? 1 : rope.num_pairs;
      const float2 turn = turns[rope.adjacent_pairs ? at / 2 : is_second ? at - distance : at];
      const float partner = is_second ? unturned[at - distance] : -unturned[at + distance];
      values[i / 8][i % 8] = values[i / 8][i % 8] * turn.x + partner * turn.y;
    }
  }

  // The Hadamard transform that num_mixed_values describes, over 8 or more values.
  __device__ __forceinline__ void mix(int num_mixed) {
    const float factor = 1 / sqrtf(static_cast<float>(num_mixed));
#pragma unroll
    for (float(&own)[8] : values) {
#pragma unroll
      for (int step = 0; step < 3 * 8; ++step) {
        const int distance = 1 << (step / 8);
        const int i = step % 8;
        if ((i & distance) != 0) continue;
        const float difference = own[i] - own[i | distance];
        own[i] += own[i | distance];
        own[i | distance] = difference;
      }
      for (int distance = 1; distance < num_mixed / 8; distance *= 2) {
#pragma unroll
        for (float& value : own) {
          const float other = __shfl_xor_sync(kAllLanes, value, distance);
          value = (threadIdx.x & distance) != 0 ? other - value : value + other;
        }
      }
#pragma unroll
      for (float& value : own) value *= factor;
    }
  }

  float values[kTiles][8];
};

}  // namespace outrider::kernels::cuda
