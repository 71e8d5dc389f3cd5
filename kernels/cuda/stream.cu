// The kernels that work on whole rows of the residual stream: embedding, adding experts, the norm, picking outputs.
#include <string>

#include "kernels/cuda/chain.h"
#include "kernels/cuda/device/embedding.cuh"
#include "kernels/cuda/device/norm.cuh"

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
  const RowPlan row = p.plan.rows[blockIdx.x];
  const bool is_live = blockIdx.x < p.plan.counts->num_rows;
  wait_for_inputs(stamp);
  // Rows that only pad the step get finite values too.
  const TokenId token = is_live ? resolve_token(row, p.slot_tokens) : 0;
  float* residual = p.residual + static_cast<size_t>(blockIdx.x) * p.width;
  look_up_row(p.table, token, p.width, blockIdx.y * kWarps + threadIdx.x / 32, gridDim.y * kWarps,
              [&](int column, float2 values) { store(residual + column, values); });
}

struct NormParams {
  Stream stream;
  StreamAddend addend;
  int width;
};

template <int kVectors>
__device__ __forceinline__ void add_experts(RowShare<kVectors>& row, const ExpertSum& experts, int width) {
  constexpr int kPairsAtOnce = kVectors <= 2 ? 9 : kVectors <= 3 ? 4 : 1;  // to have their loads in flight together
  for (int first = 0; first < experts.pairs_per_row; first += kPairsAtOnce) {
#pragma unroll
    for (int j = 0; j < kPairsAtOnce; ++j) {
      const size_t pair = blockIdx.x * experts.pairs_per_row + min(first + j, experts.pairs_per_row - 1);
      const float weight = first + j < experts.pairs_per_row ? experts.weights[pair] : 0;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const auto halves = load<uint2>(experts.outputs + pair * width + min(row.column(i), width - 4));
        const float2 low = unpack_halves(halves.x);
        const float2 high = unpack_halves(halves.y);
        const float share = row.column(i) < width ? weight : 0;
        float4& v = row.vectors[i];
        v = {fmaf(share, low.x, v.x), fmaf(share, low.y, v.y), fmaf(share, high.x, v.z), fmaf(share, high.y, v.w)};
      }
    }
  }
}

enum class Adding { kNothing, kExperts, kBranch };

// A block holds one row. The usual sizes keep to few registers, so as to fit beside two blocks of a product.
template <int kVectors, Adding kAdding>
__global__ void __maxnreg__(kAdding != Adding::kBranch && kVectors <= (kAdding == Adding::kNothing ? 5 : 2) ? 56 : 255)
    norm_kernel(const NormParams p, uint64_t* stamp) {
  using Row = RowShare<kVectors>;
  __shared__ float scratch[kNormWarps];
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();
  const Stream& stream = p.stream;
  const Row weights = Row::read(stream.norm_weight, p.width);
  const Row branch_weights =
      Row::read(stream.branch_norm, kAdding == Adding::kBranch && stream.branch_norm ? p.width : 0);
  const float scale = kAdding == Adding::kBranch && stream.scale != nullptr ? *stream.scale : 1;
  wait_for_inputs(stamp);

  float* residual = stream.residual + static_cast<size_t>(blockIdx.x) * p.width;
  Row row = Row::read(residual, kAdding == Adding::kBranch && p.addend.replaces ? 0 : p.width);
  if constexpr (kAdding == Adding::kExperts) add_experts(row, p.addend.experts, p.width);
  if constexpr (kAdding == Adding::kBranch) {
    __shared__ float branch_scratch[kNormWarps];
    const float* rows = p.addend.rows;
    Row branch = Row::read(rows + static_cast<size_t>(blockIdx.x) * p.width, rows != nullptr ? p.width : 0);
    add_experts(branch, p.addend.experts, p.width);
    row.add_branch(branch, stream, branch_weights, scale, p.width, branch_scratch);
  }
  if constexpr (kAdding != Adding::kNothing) row.write(residual, p.width);
  row.write_tap(stream, blockIdx.x, p.width);
  row.normalize(weights, p.width, stream.epsilon, scratch);
  row.write_halves(static_cast<__half*>(stream.normed.data) + static_cast<size_t>(blockIdx.x) * p.width, p.width);
}

template <Adding kAdding>
auto norm_kernel_for(int num_vectors) {
  constexpr int kUsualVectors = kAdding == Adding::kNothing ? 5 : kAdding == Adding::kExperts ? 3 : 6;
  return num_vectors <= 2               ? norm_kernel<2, kAdding>
         : num_vectors <= kUsualVectors ? norm_kernel<kUsualVectors, kAdding>
         : num_vectors <= 8             ? norm_kernel<8, kAdding>
                                        : norm_kernel<16, kAdding>;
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

void launch_norm(StepContext& step, const Stream& stream, int width, const StreamAddend& addend) {
  if (!step.chain->try_add_norm(stream, width, addend)) launch_norm_kernel(step, stream, width, addend);
}

void launch_norm_kernel(StepContext& step, const Stream& stream, int width, const StreamAddend& addend) {
  const int num_vectors = ceil_div(width, kNormThreads * 4);
  if (num_vectors > 16) {
    throw BackendError("CUDA runs models up to 16384 wide, not " + std::to_string(width) + "; use -ngl 0");
  }
  Queue& queue = *step.queue;
  const auto num_rows = static_cast<unsigned>(step.sizes.num_rows);
  const auto launch = [&](const char* name, auto kernel) {
    const int value_bytes = sizeof(float) + sizeof(__half) * (1 + addend.experts.pairs_per_row);
    queue.note_work({.num_bytes = static_cast<double>(num_rows) * width * value_bytes});
    queue.launch(name, kernel, {num_rows, kNormThreads}, NormParams{stream, addend, width});
  };
  const bool adds_experts = addend.experts.pairs_per_row > 0;
  if (addend.rows != nullptr || (adds_experts && !only_adds(stream))) {
    launch("add branch, norm", norm_kernel_for<Adding::kBranch>(num_vectors));
  } else if (adds_experts) {
    launch("add experts, norm", norm_kernel_for<Adding::kExperts>(num_vectors));
  } else {
    launch("norm", norm_kernel_for<Adding::kNothing>(num_vectors));
  }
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
