// The kernels that work on whole rows of the residual stream: embedding, adding experts, the norm, picking outputs.
#include <string>

#include "kernels/cuda/device/embedding.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;

struct EmbedParams {
  StepPlan plan;
  PackedSegment table;
  const TokenId* slot_tokens;
  float* residual;
  int width;
};

__global__ void __launch_bounds__(kThreads) embed_kernel(const EmbedParams p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  // Rows that only pad the step get finite values too.
  const TokenId token =
      blockIdx.x < p.plan.counts->num_rows ? resolve_token(p.plan.rows[blockIdx.x], p.slot_tokens) : 0;
  float* residual = p.residual + static_cast<size_t>(blockIdx.x) * p.width;
  look_up_row(p.table, token, p.width, blockIdx.y * kWarps + threadIdx.x / 32, gridDim.y * kWarps,
              [&](int column, float2 values) { store(residual + column, values); });
}

struct NormParams {
  Stream stream;
  ExpertSum experts;
  int width;
};

// A block holds one row, kVectors times four values in each thread. The usual sizes keep to few registers, so
// as to fit beside two blocks of a product.
template <int kVectors, bool kAddsExperts>
__global__ void __maxnreg__(kVectors <= 2 || (kVectors <= 5 && !kAddsExperts) ? 56 : 255)
    norm_kernel(const NormParams p, uint64_t* stamp) {
  __shared__ float scratch[kWarps];
  let_next_kernel_start();
  const auto column = [](int i) { return (i * kThreads + static_cast<int>(threadIdx.x)) * 4; };
  const auto load_vector = [&](const float* row, int i) {
    return column(i) < p.width ? load<float4>(row + column(i)) : float4{};
  };
  float4 weights[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) weights[i] = load_vector(p.stream.norm_weight, i);
  wait_for_inputs(stamp);

  const size_t row_offset = static_cast<size_t>(blockIdx.x) * p.width;
  float4 values[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) values[i] = load_vector(p.stream.residual + row_offset, i);

  constexpr int kPairsAtOnce = kVectors <= 2 ? 9 : 1;  // to have their loads in flight together
  for (int first = 0; kAddsExperts && first < p.experts.pairs_per_row; first += kPairsAtOnce) {
#pragma unroll
    for (int j = 0; j < kPairsAtOnce; ++j) {
      const size_t pair = blockIdx.x * p.experts.pairs_per_row + min(first + j, p.experts.pairs_per_row - 1);
      const float weight = first + j < p.experts.pairs_per_row ? p.experts.weights[pair] : 0;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const auto halves = load<uint2>(p.experts.outputs + pair * p.width + min(column(i), p.width - 4));
        const float2 low = unpack_halves(halves.x);
        const float2 high = unpack_halves(halves.y);
        values[i] = {fmaf(weight, low.x, values[i].x), fmaf(weight, low.y, values[i].y),
                     fmaf(weight, high.x, values[i].z), fmaf(weight, high.y, values[i].w)};
      }
    }
  }

  float squares = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (column(i) >= p.width) continue;
    const float4 v = values[i];
    if (kAddsExperts) store(p.stream.residual + row_offset + column(i), v);
    if (p.stream.tap.data != nullptr) {
      store(static_cast<__half*>(p.stream.tap.data) + static_cast<size_t>(blockIdx.x) * p.stream.tap_stride + column(i),
            uint2{pack_halves(v.x, v.y), pack_halves(v.z, v.w)});
    }
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  const float scale = rsqrtf(block_sum(squares, scratch) / p.width + p.stream.epsilon);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (column(i) >= p.width) continue;
    const float4 v = values[i];
    const float4 w = weights[i];
    store(static_cast<__half*>(p.stream.normed.data) + row_offset + column(i),
          uint2{pack_halves(v.x * scale * w.x, v.y * scale * w.y), pack_halves(v.z * scale * w.z, v.w * scale * w.w)});
  }
}

template <bool kAddsExperts>
auto norm_kernel_for(int num_vectors) {
  return num_vectors <= 2   ? norm_kernel<2, kAddsExperts>
         : num_vectors <= 5 ? norm_kernel<5, kAddsExperts>
         : num_vectors <= 8 ? norm_kernel<8, kAddsExperts>
                            : norm_kernel<16, kAddsExperts>;
}

struct GatherParams {
  StepPlan plan;
  const uint4* input;
  uint4* output;
  int row_vectors;
  RunRows run_rows;
};

__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherParams p, uint64_t* stamp) {
  let_next_kernel_start();
  int row = 0;
  if (p.run_rows.count == 0) {
    if (blockIdx.x < p.plan.counts->num_outputs) row = p.plan.output_rows[blockIdx.x];
  } else if (const int run = blockIdx.x / p.run_rows.count; run < p.plan.counts->num_short_runs) {
    row = p.plan.short_runs[run].first_row + p.run_rows.first + blockIdx.x % p.run_rows.count;
  }
  wait_for_inputs(stamp);
  const int vector = blockIdx.y * kThreads + threadIdx.x;
  if (vector < p.row_vectors) p.output[blockIdx.x * p.row_vectors + vector] = p.input[row * p.row_vectors + vector];
}

}  // namespace

void launch_embed(StepContext& step, const Matrix& table, float* residual) {
  const int width = table.spec().num_inputs;
  const dim3 blocks(step.sizes.num_rows, ceil_div(width, kWarps * kSpanColumns));
  step.queue->launch("embed", embed_kernel, {blocks, kThreads},
                     EmbedParams{step.plan, packed(table).segments()[0].packed, step.slot_tokens, residual, width});
}

void launch_norm(StepContext& step, const Stream& stream, int width, const ExpertSum& experts) {
  const int num_vectors = ceil_div(width, kThreads * 4);
  if (num_vectors > 16) {
    throw BackendError("CUDA runs models up to 16384 wide, not " + std::to_string(width) + "; use -ngl 0");
  }
  const bool adds_experts = experts.pairs_per_row > 0;
  step.queue->launch(adds_experts ? "add experts, norm" : "norm",
                     adds_experts ? norm_kernel_for<true>(num_vectors) : norm_kernel_for<false>(num_vectors),
                     {static_cast<unsigned>(step.sizes.num_rows), kThreads}, NormParams{stream, experts, width});
}

size_t gather_scratch_bytes(const StepLimits& limits) {
  return sizeof(__half) * limits.max_outputs * limits.max_matrix_inputs;
}

void launch_gather(StepContext& step, Activations input, int width, int num_rows, RunRows run_rows, void* output) {
  const GatherParams params{step.plan, static_cast<const uint4*>(input.data), static_cast<uint4*>(output), width / 8,
                            run_rows};
  const dim3 blocks(num_rows, ceil_div(params.row_vectors, kThreads));
  step.queue->launch("gather rows", gather_kernel, {blocks, kThreads}, params);
}

}  // namespace outrider::kernels::cuda
