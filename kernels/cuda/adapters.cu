#include "kernels/cuda/adapters.h"

#include <algorithm>

#include "kernels/cuda/device/adapter_kernels.cuh"

namespace outrider::kernels::cuda {
namespace {

using ExpandKernel = void (*)(AdapterParams, uint64_t*);

struct AdapterScratch {
  float* ranks;    // [items][max_adapter_ranks]
  float* results;  // [rows][max_adapted_outputs]: gates and ups, or what an op brings to the stream
};

int max_pairs_per_row(const StepLimits& limits) { return limits.experts ? limits.experts->num_used + 1 : 1; }

AdapterScratch carve_adapter_scratch(const StepLimits& limits, Carver& carver) {
  carver.take<std::byte>(experts_scratch_bytes(limits));
  const size_t max_items = std::max(limits.max_rows * max_pairs_per_row(limits), limits.max_outputs);
  return {carver.take<float>(max_items * limits.max_adapter_ranks),
          carver.take<float>(static_cast<size_t>(limits.max_rows) * limits.max_adapted_outputs)};
}

AdapterScratch scratch_of(const StepContext& step) {
  Carver carver(step.scratch);
  return carve_adapter_scratch(step.limits, carver);
}

// For `width` values a row.
float* results_scratch(const StepContext& step, int width) {
  if (width > step.limits.max_adapted_outputs) throw BackendError("the backend was not prepared for these adapters");
  return scratch_of(step).results;
}

AdaptedMatrix describe_adapted(const StepContext& step, const Matrix& matrix, const MatrixAdapters* given) {
  const MatrixSpec& spec = matrix.spec();
  const MatrixAdapters adapters = given != nullptr ? *given : MatrixAdapters{};
  if (adapters.num_ranks() > step.limits.max_adapter_ranks) {
    throw BackendError("the backend was not prepared for adapters of these ranks");
  }
  const bool is_interleaved = packed(matrix).is_interleaved();
  AdaptedMatrix result{
      .num_inputs = spec.num_inputs, .column_step = is_interleaved ? 2 : 1, .activation = spec.activation};
  int first_column = 0;
  for (size_t i = 0; i < spec.parts.size(); ++i) {
    const PartAdapters& part = adapters.parts[i];
    result.parts[i] = {part.groups,
                       static_cast<const __half*>(part.a),
                       static_cast<const __half*>(part.b),
                       part.num_groups,
                       adapters.first_rank(i),
                       spec.parts[i].num_outputs,
                       first_column};
    first_column += is_interleaved ? 1 : spec.parts[i].num_outputs;
  }
  return result;
}

// For a dense product over the step's rows.
AdapterParams describe_terms(const StepContext& step, const Matrix& matrix, const MatrixAdapters* adapters,
                             const void* input, void* output, int output_stride) {
  return {.matrices = {describe_adapted(step, matrix, adapters)},
          .plan = step.plan,
          .num_adapters = step.limits.num_adapters,
          .num_items = step.sizes.num_rows,
          .input = static_cast<const __half*>(input),
          .input_stride = matrix.spec().num_inputs,
          .slot_tokens = step.slot_tokens,
          .ranks = scratch_of(step).ranks,
          .rank_stride = step.limits.max_adapter_ranks,
          .output = output,
          .output_stride = output_stride};
}

// The second dimension of a grid, which for experts must cover however the router may spread the pairs.
unsigned max_batches(const StepContext& step, const AdapterParams& p) {
  if (p.experts.tiles == nullptr) return ceil_div(p.num_items, kBatchItems);
  const int num_pairs = step.sizes.num_rows * max_pairs_per_row(step.limits);
  const int num_lists = step.limits.experts.value().num_experts + 1;
  return std::min(num_pairs, num_pairs / p.tile_rows + num_lists) * ceil_div(p.tile_rows, kBatchItems);
}

void launch_terms(StepContext& step, const AdapterParams& p, ExpandKernel expand, bool looks_up = false) {
  int num_groups = 0;
  int num_outputs = 0;
  int num_parts = 0;
  for (const AdaptedMatrix& matrix : p.matrices) {
    for (int i = 0; i < kMaxMatrixParts; ++i) {
      num_groups = std::max(num_groups, matrix.parts[i].num_groups);
      num_outputs = std::max(num_outputs, matrix.parts[i].num_outputs);
      if (matrix.parts[i].num_groups > 0) num_parts = std::max(num_parts, i + 1);
    }
  }
  if (num_groups == 0) throw BackendError("an adapted product has no adapter");
  const unsigned num_batches = max_batches(step, p);
  step.queue->launch("adapters, reduce", looks_up ? look_up_kernel : reduce_kernel,
                     {dim3(num_groups, num_batches, num_parts), looks_up ? kLookUpThreads : kReduceThreads}, p);
  const dim3 blocks(ceil_div(num_outputs, kExpandOutputs), num_batches, p.unmixed != nullptr ? 1 : num_parts);
  step.queue->launch("adapters, expand", expand, {blocks, kExpandThreads}, p);
}

void embed_adapted(StepContext& step, const AdaptedProductOp& op) {
  const int width = op.matrix->spec().num_inputs;
  launch_embed(step, *op.matrix, op.stream.residual);
  AdapterParams p = describe_terms(step, *op.matrix, op.adapters, nullptr, op.stream.residual, width);
  std::swap(p.matrices[0].num_inputs, p.matrices[0].parts[0].num_outputs);
  launch_terms(step, p, expand_kernel<float>, /*looks_up=*/true);
  launch_norm(step, op.stream, width, {.rows = op.stream.residual, .replaces = true});
}

void project_adapted(StepContext& step, const AdaptedProductOp& op) {
  const MatrixSpec& spec = op.matrix->spec();
  AdapterParams p =
      describe_terms(step, *op.matrix, op.adapters, op.input.data, op.output.data, padded_width(spec.num_outputs()));
  ProductOutput output{p.output, p.output_stride, Epilogue::kStoreHalf};
  if (spec.gated) {
    p.unmixed_stride = 2 * spec.num_outputs();
    p.unmixed = results_scratch(step, p.unmixed_stride);
    output = {p.unmixed, p.unmixed_stride, Epilogue::kStoreFloat};
  }
  launch_product(step, *op.matrix, op.bias, op.input.data, p.num_items, output);
  launch_terms(step, p, spec.gated ? expand_gated_kernel : expand_kernel<__half>);
}

void project_adapted_into_stream(StepContext& step, const AdaptedProductOp& op) {
  const int width = op.matrix->spec().num_outputs();
  float* branch = results_scratch(step, width);
  launch_product(step, *op.matrix, op.bias, op.input.data, step.sizes.num_rows, {branch, width, Epilogue::kStoreFloat});
  launch_terms(step, describe_terms(step, *op.matrix, op.adapters, op.input.data, branch, width), expand_kernel<float>);
  launch_norm(step, op.stream, width, {.rows = branch, .replaces = op.stream.replaces});
}

void project_adapted_logits(StepContext& step, const AdaptedProductOp& op) {
  if (step.sizes.num_outputs == 0) return;
  const MatrixSpec& spec = op.matrix->spec();
  AdapterParams p = describe_terms(step, *op.matrix, op.adapters, op.input.data, op.logits, spec.num_outputs());
  p.num_items = step.sizes.num_outputs;
  p.has_output_rows = true;
  launch_gather(step, op.input, spec.num_inputs, p.num_items, {}, step.scratch);
  launch_product(step, *op.matrix, op.bias, step.scratch, p.num_items,
                 {p.output, p.output_stride, Epilogue::kStoreFloat});
  launch_terms(step, p, expand_kernel<float>);
}

void multiply_adapted_experts(StepContext& step, ExpertProduct product, const MatrixAdapters* routed,
                              const MatrixAdapters* shared, const ExpertWork& work, int tile_rows) {
  if (routed == nullptr && shared == nullptr) return launch_expert_product(step, product, work, tile_rows);
  AdapterParams p = describe_terms(step, *product.routed, routed, product.input, product.output, product.output_stride);
  if (product.shared != nullptr) p.matrices[1] = describe_adapted(step, *product.shared, shared);
  p.experts = work;
  p.tile_rows = tile_rows;
  p.input_stride = product.input_stride;
  p.input_rows = product.input_rows;
  if (product.routed->spec().gated) {
    p.unmixed_stride = 2 * product.output_stride;
    p.unmixed = results_scratch(step, p.unmixed_stride * max_pairs_per_row(step.limits));
    product.unmixed = p.unmixed;
  }
  launch_expert_product(step, product, work, tile_rows);
  launch_terms(step, p, p.unmixed != nullptr ? expand_gated_kernel : expand_kernel<__half>);
}

}  // namespace

size_t adapter_scratch_bytes(const StepLimits& limits) {
  Carver carver;
  carve_adapter_scratch(limits, carver);
  return carver.used_bytes();
}

void launch_adapted_product(StepContext& step, const AdaptedProductOp& op) {
  switch (op.kind) {
    case AdaptedProductOp::Kind::kEmbed:
      return embed_adapted(step, op);
    case AdaptedProductOp::Kind::kProject:
      return project_adapted(step, op);
    case AdaptedProductOp::Kind::kProjectIntoStream:
      return project_adapted_into_stream(step, op);
    case AdaptedProductOp::Kind::kProjectLogits:
      return project_adapted_logits(step, op);
  }
}

void launch_router_terms(StepContext& step, const ExpertsOp& op, float* logits, int stride) {
  if (op.adapters->router == nullptr) return;
  const Activations input = op.router_input.data != nullptr ? op.router_input : op.stream.normed;
  launch_terms(step, describe_terms(step, *op.router, op.adapters->router, input.data, logits, stride),
               expand_kernel<float>);
}

void launch_adapted_experts(StepContext& step, const ExpertAdapters& adapters, const ExpertProduct& gate_up,
                            const ExpertProduct& down, const ExpertWork& work, int tile_rows) {
  multiply_adapted_experts(step, gate_up, adapters.gate_up, adapters.shared_gate_up, work, tile_rows);
  multiply_adapted_experts(step, down, adapters.down, adapters.shared_down, work, tile_rows);
}

}  // namespace outrider::kernels::cuda
