// The host side of each op. An op's scratch is dead once it ends, so all ops share the same bytes; each has a function
// that says how many it needs.
#pragma once

#include <cuda_fp16.h>

#include "kernels/backend.h"
#include "kernels/cuda/product_params.h"
#include "kernels/cuda/queue.h"
#include "kernels/cuda/step_plan.h"
#include "kernels/cuda/tuning.h"
#include "kernels/lasting_state.h"

namespace outrider::kernels::cuda {

class Chain;

// What every launcher is given.
struct StepContext {
  Queue* queue = nullptr;
  Chain* chain = nullptr;
  Tuning tuning;
  StepLimits limits;
  StepPlan plan{};  // on the device
  // What launches are sized for. In a step that may be replayed these are upper bounds, and the plan has the truth.
  StepCounts sizes{};
  TokenId* slot_tokens = nullptr;  // [max_runs][kSlotTokens]
  std::byte* scratch = nullptr;
  // These are not scratch: each is zero between kernels, or is used while another op's scratch is live.
  uint4* part_mail = nullptr;
  uint32_t* router_counters = nullptr;
  uint32_t* delta_counters = nullptr;
  std::byte* spilled_pages = nullptr;
  float* chain_sums = nullptr;
  uint32_t* chain_counters = nullptr;
  std::byte* chain_mailboxes = nullptr;
};

// step_copy.cu: brings a plan from page-locked memory without leaving the compute queue for a copy engine.
void launch_copy(Queue& queue, void* destination, const void* source, size_t num_bytes);

// product.cpp
struct ProductOutput {
  void* data;
  int stride;
  Epilogue epilogue;  // a gated matrix chooses its own, but kStoreFloat gets its gates and ups unmixed
  int first_column = 0;
};

size_t product_mail_vectors(int max_rows, int num_multiprocessors);
void launch_product(StepContext& step, const Matrix& matrix, const float* bias, const void* input, int num_rows,
                    const ProductOutput& output);

struct ExpertProduct {
  const Matrix* routed;
  const Matrix* shared;  // or null
  const __half* input;
  int input_stride;
  const int* input_rows;
  __half* output;  // a row for each pair
  int output_stride;
  const float* bias = nullptr;  // of the routed experts
  float* unmixed = nullptr;     // takes gates and ups in place of `output`, in rows twice as far apart
};

// Of a matrix that has a single part or is gated. A gated pair of two types takes two passes.
int num_passes(const Matrix* matrix);
ProductSegment pass_segment(const Matrix& matrix, int pass, const float* bias = nullptr);
KernelWork expert_work(const ExpertProduct& product, const ExpertsShape& shape, int num_rows);
// For the profiler: "product 5120 x 17408 gated Q4_K".
std::string describe_product(const MatrixSpec& spec);

int expert_tile_rows(const StepContext& step, const ExpertsShape& shape);
void launch_expert_product(StepContext& step, const ExpertProduct& product, const ExpertWork& work, int tile_rows);
// Both, in one launch where that is faster.
void launch_expert_products(StepContext& step, const ExpertProduct& gate_up, const ExpertProduct& down,
                            const ExpertWork& work, int tile_rows);

// stream.cu
struct ExpertSum {
  const __half* outputs = nullptr;  // [rows][pairs_per_row][width]
  const float* weights = nullptr;   // [rows][pairs_per_row]
  int pairs_per_row = 0;
};

// What Stream calls b: the sum of the two, either of which may be absent.
struct StreamAddend {
  ExpertSum experts;
  const float* rows = nullptr;  // [rows][width]; it may be the residual itself, if that is replaced
  bool replaces = false;        // with `rows`, as in Stream
};

// Whether a kernel may add its results to the residual as they are.
inline bool only_adds(const Stream& stream) {
  return stream.gain == 1 && stream.branch_norm == nullptr && stream.scale == nullptr;
}

void launch_embed(StepContext& step, const Matrix& table, float* residual);
// With no addend, it only norms what the residual holds.
void launch_norm(StepContext& step, const Stream& stream, int width, const StreamAddend& addend = {});
// The same, never as part of a chain.
void launch_norm_kernel(StepContext& step, const Stream& stream, int width, const StreamAddend& addend);
size_t gather_scratch_bytes(const StepLimits& limits);
// The same rows of every short run; with a count of 0, the step's output rows instead.
struct RunRows {
  int first = 0;
  int count = 0;
};

// Copies them side by side, and fills up to `num_rows` with others.
void launch_gather(StepContext& step, Activations input, int width, int num_rows, RunRows run_rows, void* output);

// row_ops.cu
void launch_cap(StepContext& step, float* logits, int num_tokens, float cap);
void launch_activate(StepContext& step, const ActivateOp& op);
void launch_layer_inputs(StepContext& step, const LayerInputsOp& op);

// attention.cu
size_t attention_page_bytes(const AttentionShape& shape);
size_t spilled_pages_bytes(const StepLimits& limits);
size_t attention_scratch_bytes(const StepLimits& limits);
void launch_attention(StepContext& step, const AttentionOp& op);

// delta_decode.cu and delta_prefill.cu
size_t delta_slot_bytes(const DeltaNetShape& shape);
std::vector<StateRange> delta_lasting_ranges(const DeltaNetShape& shape);
size_t delta_scratch_bytes(const StepLimits& limits);
size_t num_delta_counters(const StepLimits& limits);
void launch_delta_decode(StepContext& step, const DeltaNetOp& op);
void launch_delta_prefill(StepContext& step, const DeltaNetOp& op);

// drafting.cu
void launch_pair(StepContext& step, const PairOp& op);
void launch_remember(StepContext& step, const HiddenRows& hidden);
size_t draft_scratch_bytes(const StepLimits& limits);
// `drafts` is [max_runs][kMaxDrafts] in page-locked memory.
void launch_draft(StepContext& step, const DraftOp& op, Draft* drafts);

// encoder.cu
void launch_layer_norm(StepContext& step, const LayerNormOp& op);

// experts.cu
size_t num_router_counters(const StepLimits& limits);
size_t experts_scratch_bytes(const StepLimits& limits);
void launch_experts(StepContext& step, const ExpertsOp& op);

}  // namespace outrider::kernels::cuda
