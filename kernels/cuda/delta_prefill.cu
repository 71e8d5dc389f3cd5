// The delta rule for long runs, 64 tokens at a time, as matrix products.
//
// Within a chunk, with G the running sum of log decays and S the state before it, the updates U solve
//   (I + A) U = beta * (V - exp(G) * K S),   A[i][j] = beta[i] * exp(G[i] - G[j]) * k[i].k[j] for j < i,
// and then O = exp(G) * Q S + P U,   P[i][j] = exp(G[i] - G[j]) * q[i].k[j] for j <= i,
// and S becomes exp(G[last]) * S + K' (exp(G[last] - G) * U).
// The first kernel makes what does not depend on S, for all chunks at once: Q, K, V, P and T = (I + A)^-1 * beta.
// The second carries S through a run's chunks, and the third applies the gated norm to O.
#include "kernels/cuda/device/delta_scan.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

static_assert(kDeltaChunkRows == kTileRows);

DeltaScratch carve(const StepLimits& limits, Carver& carver) {
  const size_t num_chunks = max_delta_chunks(limits);
  return {carver.take<KeyRecord>(num_chunks * limits.delta_net->num_key_heads),
          carver.take<ValueRecord>(num_chunks * limits.delta_net->num_value_heads)};
}

// ---- The first kernel: a warpgroup for each chunk and value head ----

constexpr int kCouplingStride = kTileRows + 4;  // keeps rows aligned, and a warp's writes in different banks

struct PrepareShared {
  union {
    KeyRecord tiles;
    float coupling[kTileRows][kCouplingStride];  // A
  };
  float log_decays[kTileRows];  // G
  float betas[kTileRows];
};

// Convolves a chunk's query, key or value (`part` 0 to 2). A thread takes 8 channels of 8 tokens, and calls
// write(offset in a tile, vector) for each token. Tokens past the run's end are zero.
template <typename Write>
__device__ __forceinline__ void convolve_chunk(const DeltaPrefillParams& p, const DeltaHead& head, int part,
                                               int first_token, int num_tokens, Write write) {
  const int vector = threadIdx.x % 16;
  const int first_row = threadIdx.x / 16 * 8;
  const int own = part * kDeltaHead + vector * 8;
  uint4 inputs[8 + kConvHistory];
#pragma unroll
  for (int i = 0; i < 8 + kConvHistory; ++i) {
    inputs[i] = head.clamped_conv_input(max(0, first_token + first_row + i - kConvHistory), own);
  }
  if (first_token + first_row == 0) {
#pragma unroll
    for (int i = 0; i < kConvHistory; ++i) inputs[i] = head.conv_input<uint4>(i - kConvHistory, own);
  }
  float4 taps[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) taps[c] = head.conv_taps(own)[c];

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float u[kConvTaps][8];
#pragma unroll
    for (int tap = 0; tap < kConvTaps; ++tap) unpack_vector(inputs[i + tap], u[tap]);
    float y[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) y[c] = convolve(taps[c], u[0][c], u[1][c], u[2][c], u[3][c]);
    if (part < 2) {
      const float scale = rsqrtf(lanes_sum<16>(sum_of_squares(y)) + p.op.epsilon);
#pragma unroll
      for (float& value : y) value *= scale;
    }
    write(tile_offset(first_row + i, vector), first_row + i < num_tokens ? pack_vector(y) : uint4{});
  }
}

// One warp, two tokens a lane.
__device__ __forceinline__ void accumulate_decays(const DeltaHead& head, int first_token, int num_tokens,
                                                  PrepareShared& shared, ValueRecord& record) {
  const int row = threadIdx.x * 2;
  const float2 weights = head.decay_weights();
  const float2 first = row < num_tokens ? head.gates(first_token + row, weights) : float2{};
  const float2 second = row + 1 < num_tokens ? head.gates(first_token + row + 1, weights) : float2{};
  float through = first.x + second.x;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, through, distance);
    if (threadIdx.x >= distance) through += before;
  }
  const float before = __shfl_up_sync(kAllLanes, through, 1);
  const float2 sums = {(threadIdx.x > 0 ? before : 0) + first.x, through};
  const float total = __shfl_sync(kAllLanes, through, 31);
  store(shared.log_decays + row, sums);
  store(shared.betas + row, float2{first.y, second.y});
  store(record.decays_from_start + row, float2{expf(sums.x), expf(sums.y)});
  store(record.decays_to_end + row, float2{expf(total - sums.x), expf(total - sums.y)});
}

// Forward substitution in FP32, a thread for each column of T.
__device__ __forceinline__ void solve_column(const PrepareShared& shared, int column, ValueRecord& record) {
  float solved[kTileRows] = {};
  const float beta = shared.betas[column];
#pragma unroll
  for (int row = 0; row < kTileRows; ++row) {
    float4 sum{};
#pragma unroll
    for (int j = 0; j < row; j += 4) {  // A is zero from the diagonal on
      const auto a = load<float4>(&shared.coupling[row][j]);
      sum = {fmaf(a.x, solved[j], sum.x), fmaf(a.y, solved[j + 1], sum.y), fmaf(a.z, solved[j + 2], sum.z),
             fmaf(a.w, solved[j + 3], sum.w)};
    }
    solved[row] = (row == column ? beta : 0) - ((sum.x + sum.y) + (sum.z + sum.w));
    store(record.solver + panel_offset(row, column / 8) + column % 8 * 2, to_half(solved[row]));
  }
}

__global__ void __launch_bounds__(kWarpgroupThreads, 3)
    prepare_kernel(const __grid_constant__ DeltaPrefillParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte delta_shared[];
  auto& shared = *reinterpret_cast<PrepareShared*>(delta_shared);
  let_next_kernel_start();
  const DeltaChunk chunk = p.plan.chunks[blockIdx.y];
  const RunPlan run = p.plan.long_runs[chunk.long_run];
  const DeltaHead head(p.op, run, blockIdx.x);
  const int num_tokens = min(kTileRows, run.num_rows - chunk.first_token);
  ValueRecord& record = p.value_record(blockIdx.y, blockIdx.x);
  auto* key_tiles = reinterpret_cast<std::byte*>(&p.key_record(blockIdx.y, blockIdx.x));
  wait_for_inputs(stamp);

  if (threadIdx.x < 32) accumulate_decays(head, chunk.first_token, num_tokens, shared, record);
#pragma unroll 1
  for (int part = 0; part < 3; ++part) {
    convolve_chunk(p, head, part, chunk.first_token, num_tokens, [&](int offset, uint4 vector) {
      if (part == 2) return store(record.values + offset, vector);
      store(delta_shared + part * kHeadTileBytes + offset, vector);
      if (blockIdx.x < p.op.shape.num_key_heads) store(key_tiles + part * kHeadTileBytes + offset, vector);
    });
  }
  fence_async_shared();
  __syncthreads();

  const SharedOperand keys(shared_address(shared.tiles.keys));
  float key_dots[32] = {};
  float query_dots[32] = {};
  pin(key_dots);
  pin(query_dots);
  begin_products();
  multiply_tiles<kDeltaHead>(key_dots, keys, keys);
  multiply_tiles<kDeltaHead>(query_dots, SharedOperand(shared_address(shared.tiles.queries)), keys);
  commit_products();
  wait_products<0>();
  pin(key_dots);
  pin(query_dots);
  __syncthreads();  // A overwrites the tiles

#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2;
    const auto decay = [&](int from) {
      return from <= row ? fast_exp(shared.log_decays[row] - shared.log_decays[from]) : 0;
    };
    const float2 decays = {decay(column), decay(column + 1)};
    const float beta = shared.betas[row];
    store(&shared.coupling[row][column], float2{column < row ? beta * decays.x * key_dots[i] : 0,
                                                column + 1 < row ? beta * decays.y * key_dots[i + 1] : 0});
    store(record.scores + panel_offset(row, i / 4) + column % 8 * 2,
          pack_halves(decays.x * query_dots[i], decays.y * query_dots[i + 1]));
  }
  __syncthreads();
  if (threadIdx.x < kTileRows) solve_column(shared, threadIdx.x, record);
}

// ---- The third kernel: a block for each chunk and value head, with 16 threads for a token ----

__global__ void __launch_bounds__(kDeltaThreads)
    gated_norm_kernel(const __grid_constant__ DeltaPrefillParams p, uint64_t* stamp) {
  let_next_kernel_start();
  const DeltaChunk chunk = p.plan.chunks[blockIdx.y];
  const RunPlan run = p.plan.long_runs[chunk.long_run];
  const DeltaHead head(p.op, run, blockIdx.x);
  const int column = threadIdx.x % 16 * 8;
  const int first_token = chunk.first_token + threadIdx.x / 16;
  float weights[8];
#pragma unroll
  for (int c = 0; c < 8; ++c) weights[c] = p.op.norm_weight[column + c];
  wait_for_inputs(stamp);

  uint4 outputs[4] = {};
  uint4 gates[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first_token + 16 * i >= run.num_rows) continue;
    outputs[i] = load<uint4>(head.output(first_token + 16 * i) + column);
    gates[i] = load<uint4>(head.z(first_token + 16 * i) + column);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float values[8];
    float z[8];
    unpack_vector(outputs[i], values);
    unpack_vector(gates[i], z);
    // The query's scale is applied only here, to keep small outputs clear of FP16's subnormals.
    const float squares = lanes_sum<16>(sum_of_squares(values)) * (kQueryScale * kQueryScale);
    const float scale = rsqrtf(squares / kDeltaHead + p.op.epsilon) * kQueryScale;
#pragma unroll
    for (int c = 0; c < 8; ++c) values[c] *= scale * weights[c] * silu(z[c]);
    if (first_token + 16 * i < run.num_rows) store(head.output(first_token + 16 * i) + column, pack_vector(values));
  }
}

}  // namespace

size_t delta_scratch_bytes(const StepLimits& limits) {
  Carver carver;
  if (limits.delta_net) carve(limits, carver);
  return carver.used_bytes();
}

void launch_delta_prefill(StepContext& step, const DeltaNetOp& op) {
  if (step.sizes.num_long_runs == 0) return;
  Carver carver(step.scratch);
  const DeltaPrefillParams params{op, step.plan, carve(step.limits, carver)};
  const unsigned num_heads = op.shape.num_value_heads;
  step.queue->launch("delta prepare", prepare_kernel,
                     {dim3(num_heads, step.sizes.num_chunks), kWarpgroupThreads, sizeof(PrepareShared)}, params);
  step.queue->launch(
      "delta scan", scan_kernel,
      {dim3(2 * num_heads, step.sizes.num_long_runs), kWarpgroupThreads, scan_shared_bytes(step.queue->target())},
      params);
  step.queue->launch("delta norm", gated_norm_kernel, {dim3(num_heads, step.sizes.num_chunks), kDeltaThreads}, params);
}

}  // namespace outrider::kernels::cuda
