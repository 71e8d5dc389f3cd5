// The kernels that work on whole rows of the residual stream: embedding, adding experts, the norm, picking outputs.
#include <string>

#include "kernels/cuda/device/weight_formats.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;

struct EmbedParams {
  StepPlan plan;
  PackedSegment table;
  const TokenId* last_sampled;
  float* residual;
  int width;
};

// A warp unpacks one chunk of the token's strip as a product would, and keeps one row of the 16. That spares a second
// copy of a table that is also the output head.
__global__ void __launch_bounds__(kThreads) embed_kernel(const EmbedParams p, uint64_t* stamp) {
  let_next_kernel_start();
  wait_for_inputs(stamp);
  const int row = blockIdx.x;
  const int lane = threadIdx.x % 32;
  TokenId token = 0;  // rows that only pad the step get finite values too
  if (row < p.plan.counts->num_rows) {
    const RowPlan planned = p.plan.rows[row];
    token = planned.token == kLastSampled ? p.last_sampled[planned.slot] : planned.token;
  }
  if (lane / 4 != token % kStripRows / 2) return;

  const float scale = p.table.row_scales[token];
  with_format(p.table.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::kValue;
    constexpr int kBlockChunks = block_columns(kFormat) / kChunkColumns;
    const int block = blockIdx.y * kWarps + threadIdx.x / 32;
    for (int index = block; index * block_columns(kFormat) < p.width; index += gridDim.y * kWarps) {
      const std::byte* strip =
          p.table.block(token / kBandRows, index) + token % kBandRows / kStripRows * strip_bytes(kFormat);
      const auto header = Strip<kFormat>::load_header(strip, lane);
#pragma unroll
      for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
        ChunkOperands operands;
        Strip<kFormat>::unpack(strip, header, chunk, lane, operands);
#pragma unroll
        for (int pair = 0; pair < 16; pair += 2) {
          const int column = (index * kBlockChunks + chunk) * kChunkColumns + pair_column(pair, lane);
          const float2 values =
              unpack_halves(token % 2 == 0 ? operands[pair / 4][pair % 4] : operands[pair / 4][pair % 4 + 1]);
          if (column >= p.width) continue;
          store(p.residual + static_cast<size_t>(row) * p.width + column, float2{values.x * scale, values.y * scale});
        }
      }
    }
  });
}

struct NormParams {
  Stream stream;
  ExpertSum experts;
  int width;
};

// A block holds one row, kVectors times four values in each thread.
template <int kVectors, bool kAddsExperts>
__global__ void __launch_bounds__(kThreads) norm_kernel(const NormParams p, uint64_t* stamp) {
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

  constexpr int kPairsAtOnce = kVectors <= 2 ? 5 : 1;  // to have their loads in flight together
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
};

__global__ void __launch_bounds__(kThreads) gather_kernel(const GatherParams p, uint64_t* stamp) {
  let_next_kernel_start();
  const int row = blockIdx.x < p.plan.counts->num_outputs ? p.plan.output_rows[blockIdx.x] : 0;
  wait_for_inputs(stamp);
  const int vector = blockIdx.y * kThreads + threadIdx.x;
  if (vector < p.row_vectors) p.output[blockIdx.x * p.row_vectors + vector] = p.input[row * p.row_vectors + vector];
}

}  // namespace

void launch_embed(StepContext& step, const Matrix& table, float* residual) {
  const int width = table.spec().num_inputs;
  const dim3 blocks(step.sizes.num_rows, ceil_div(width, kWarps * kSpanColumns));
  step.queue->launch("embed", embed_kernel, {blocks, kThreads},
                     EmbedParams{step.plan, packed(table).segments()[0].packed, step.last_sampled, residual, width});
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

const void* launch_gather_outputs(StepContext& step, Activations input, int width) {
  const GatherParams params{step.plan, static_cast<const uint4*>(input.data), reinterpret_cast<uint4*>(step.scratch),
                            width / 8};
  const dim3 blocks(step.sizes.num_outputs, ceil_div(params.row_vectors, kThreads));
  step.queue->launch("gather outputs", gather_kernel, {blocks, kThreads}, params);
  return step.scratch;
}

}  // namespace outrider::kernels::cuda
