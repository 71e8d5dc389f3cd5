// What happens to one head of one row before attention. A warp holds the head: 8 values a lane for each of its tiles.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"

namespace outrider::kernels::cuda {

// The cosine and sine of a pair's angle.
__device__ __forceinline__ float2 turn_of(const Rope& rope, int position, float frequency) {
  float sine;
  float cosine;
  sincosf(static_cast<float>(position) * frequency, &sine, &cosine);
  return {cosine * rope.magnitude, sine * rope.magnitude};
}

// From a multiple of 16 bytes.
__device__ __forceinline__ void load_floats(const void* source, float (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float4 quad = static_cast<const float4*>(source)[i];
    values[4 * i] = quad.x;
    values[4 * i + 1] = quad.y;
    values[4 * i + 2] = quad.z;
    values[4 * i + 3] = quad.w;
  }
}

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
      for (float& factor : weights[tile]) factor = 1;
      if (weight != nullptr && has_values) load_floats(weight + column(tile), weights[tile]);
      unpack_vector(has_values ? load<uint4>(input + column(tile)) : uint4{}, values[tile]);
      squares += sum_of_squares(values[tile]);
    }
    if (!is_normed) return;
    const float scale = rsqrtf(__fdividef(lanes_sum(squares), op.shape.head_size) + op.epsilon);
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
    if (!rope.adjacent_pairs && rope.num_pairs % 8 == 0) return rotate_vectors(rope.num_pairs, turns, unturned);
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

 private:
  // The usual case, in which the partners of a lane's values lie side by side.
  __device__ __forceinline__ void rotate_vectors(int num_pairs, const float2* turns, const float* unturned) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (column(tile) >= 2 * num_pairs) continue;
      const bool is_second = column(tile) >= num_pairs;
      const int pair = column(tile) - (is_second ? num_pairs : 0);
      float partners[8];
      float own_turns[2][8];
      load_floats(unturned + pair + (is_second ? 0 : num_pairs), partners);
      load_floats(turns + pair, own_turns[0]);
      load_floats(turns + pair + 4, own_turns[1]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* turn = own_turns[i / 4] + i % 4 * 2;
        values[tile][i] = values[tile][i] * turn[0] + (is_second ? partners[i] : -partners[i]) * turn[1];
      }
    }
  }
};

}  // namespace outrider::kernels::cuda
