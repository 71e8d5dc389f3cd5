// What the host tells the chain kernel (chain_kernel.cu), which runs consecutive ops on one row as its phases.
#pragma once

#include "kernels/cuda/product_params.h"
#include "kernels/cuda/step_plan.h"

namespace outrider::kernels::cuda {

inline constexpr int kChainWarps = 12;  // that compute; one more fetches weights. More would get too few registers
inline constexpr int kChainThreads = kChainWarps * 32;
inline constexpr int kStripPairs = kStripRows / 2;  // a thread finishes two neighbouring rows of the weights
inline constexpr int kMaxChainSlots = 12;
inline constexpr int kMaxChainWidth = 6144;      // of the stream
inline constexpr int kMailboxBytes = 640 << 10;  // of one launch
inline constexpr int kChainDeltaRowOffset = 2048;
inline constexpr int kMinChainDeltaBytes = 16 << 10;

inline constexpr int kMaxChainPhases = 36;
inline constexpr int kMaxChainSegments = 44;
inline constexpr int kMaxChainNorms = 9;
inline constexpr int kMaxChainDeltas = 3;

inline constexpr int kNoMail = -1;

enum class PhaseKind : int32_t {
  kProduct,
  kGateUp,  // of a row's experts; its mail is the router's logits, and its input that of the phase before
  kDown,
  kNorm,  // leaves its result in shared memory, as the next phase's input
  kDelta,
  kGuess,  // the router's product on the residual as it is before the mixer, by blocks that kDelta leaves idle
};

// Blocks share out a segment's strips. For kGateUp's routed experts, each choice has that many blocks.
struct ChainSegment {
  ProductSegment product;
  int num_strips = 0;  // of one expert
  int bytes_per_strip = 0;
  int blocks_per_span = 0;
  int first_block = 0;
  int num_blocks = 0;
  int first_tile = 0;  // the product kernel's

  [[nodiscard]] __host__ __device__ int task_bytes() const { return bytes_per_strip * blocks_per_span; }
};

struct ChainPhase {
  PhaseKind kind = PhaseKind::kProduct;
  int input_mail = kNoMail;  // offsets into the mailbox
  int output_mail = kNoMail;
  int guess_mail = kNoMail;  // kGateUp: the logits of its kGuess
  int guess_norm = 0;        // kGuess: the norm that the router's real input will have
  int first = 0;             // its first segment, or its norm, or its delta-net op
  int num_segments = 0;      // for experts, the routed ones and perhaps the shared one
  int choice_stride = 0;     // for experts: values from one choice's mail to the next, in whole spans
  int num_shared_tiles = 0;  // these two as in ProductParams
  int spans_per_share = 0;
  const __half* input = nullptr;  // only in a first phase
  void* output = nullptr;         // null if nothing outside the chain can read it
  bool adds_residual = false;  // to the result. For kNorm: its mail is added to the residual, and does not replace it
  bool has_branch = false;     // kNorm: its mail is what Stream calls b
};

// A chain's expert blocks all have one shape.
struct ChainRouting {
  int num_experts = 0;
  int num_used = 0;
  int pairs_per_row = 0;
};

// What the attention op after a chain reads first. It comes to the L2 cache once the chain has asked for its own
// weights.
struct AttentionPrefetch {
  PoolView pages;
  const int32_t* page_table = nullptr;
  const AttentionItem* item = nullptr;  // any of the run's
  int tiles_per_page = 0;
  int tile_bytes = 0;
  int tiles_per_block = 0;  // 0 if there is no such op
  const float* norms[2] = {};
  int head_size = 0;
};

struct alignas(16) ChainParams {
  int num_phases = 0;
  int ring_bytes = 0;
  int num_copies = 0;
  // In shared memory, after the kernel's own records and the residual.
  int work_offset = 0;
  int slots_offset = 0;
  int width = 0;
  const float* residual = nullptr;  // or null; every block keeps a copy
  const RunPlan* run = nullptr;
  uint32_t* counters = nullptr;    // two, which wrap
  std::byte* mailboxes = nullptr;  // two, which launches use in turn
  ChainRouting routing;
  AttentionPrefetch attention;
  ChainPhase phases[kMaxChainPhases];
  const float* expert_scales[kMaxChainPhases] = {};  // of a kGateUp phase
  ChainSegment segments[kMaxChainSegments];
  Stream norms[kMaxChainNorms];  // a null residual or normed is not written
  DeltaNetOp deltas[kMaxChainDeltas];
};

// The kernel's own records.
inline constexpr int kChainRecordBytes = sizeof(ChainParams) + 3456;

// Of the work area: the inputs, and then each task's sums.
__host__ __device__ constexpr int chain_input_bytes(int num_spans) { return num_spans * kSpanColumns * sizeof(__half); }
constexpr int chain_work_bytes(int num_spans, int num_strips) {
  return chain_input_bytes(num_spans) + num_spans * num_strips * kStripRows * sizeof(float);
}

// A delta-net phase works past the inputs of the product that follows it.
__host__ __device__ constexpr int chain_delta_offset(const DeltaNetShape& shape) {
  return chain_input_bytes(ceil_div(shape.output_width(), kSpanColumns));
}

using ChainKernel = void (*)(ChainParams, uint64_t*);
ChainKernel chain_kernel(bool has_usual_formats);

}  // namespace outrider::kernels::cuda
