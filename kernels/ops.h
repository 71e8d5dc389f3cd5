// The arguments of each op. kernels/reference/ defines their mathematics.
//
// Every pointer is to the backend's memory, aligned to 256 bytes. Per-row buffers are dense, row after row, and have
// room for StepLimits::max_rows rows: a backend may scribble on rows past the step's last.
// N(x; w) = w * x / sqrt(mean(x^2) + epsilon).
#pragma once

#include <cstddef>

#include "kernels/matrix.h"

namespace outrider::kernels {

// Rows of Backend::activation_type() values. Widths are multiples of 8.
struct Activations {
  void* data = nullptr;
};

// Ops that write the residual stream also apply the norm that follows them: normed = N(residual; norm_weight).
struct Stream {
  float* residual = nullptr;  // [rows][width]
  Activations normed;         // [rows][width]
  const float* norm_weight = nullptr;
  float epsilon = 0;
  bool replaces = false;  // for project_into_stream: the residual's old values count as zero
  Activations tap;        // or null; gets a copy of the new residual, in rows `tap_stride` values apart
  int tap_stride = 0;
};

// The width of what Backend::project writes: the matrix's outputs, padded with unspecified values.
constexpr int padded_width(int num_outputs) { return (num_outputs + 7) / 8 * 8; }

struct AttentionShape {
  int num_heads = 0;
  int num_kv_heads = 0;  // query head h reads KV head h / (num_heads / num_kv_heads)
  int head_size = 0;     // a multiple of 8
  bool gated = false;    // each query head is followed by head_size gate values; output *= sigmoid(gate)

  [[nodiscard]] constexpr int query_width() const { return num_heads * head_size * (gated ? 2 : 1); }
  [[nodiscard]] constexpr int input_width() const { return query_width() + 2 * num_kv_heads * head_size; }
  [[nodiscard]] constexpr int output_width() const { return num_heads * head_size; }
};

struct Rope {
  int num_pairs = 0;                   // the first 2 * num_pairs values of a head turn
  bool adjacent_pairs = false;         // pair i is (2i, 2i + 1) rather than (i, i + num_pairs)
  const float* frequencies = nullptr;  // [num_pairs]; angle = float(position) * frequency, rounded to FP32
  float magnitude = 1;                 // multiplies cos and sin (YaRN)
};

// One layer's share of a pool. Item i (a page or a slot) starts at base + i * stride_bytes, and its layout is the
// backend's own. Both are multiples of 256. The memory was zero when the pool got it, and only this op writes it.
struct PoolView {
  std::byte* base = nullptr;
  size_t stride_bytes = 0;
};

// Per-head norms, RoPE, writing the new keys and values to the cache in FP16, then causal attention.
struct AttentionOp {
  AttentionShape shape;
  Activations input;                  // [rows][input_width]: queries (and gates), keys, values
  const float* query_norm = nullptr;  // [head_size], or null for no norm
  const float* key_norm = nullptr;    // likewise
  float epsilon = 0;
  Rope rope;
  float score_scale = 0;
  PoolView pages;      // Backend::kv_page_bytes each
  Activations output;  // [rows][output_width]

  // If set, this is [rows][2 * num_kv_heads * head_size] and `input` is [rows][query_width]. With no `input` the op
  // only writes the cache, which it may do with the drafter's shape in any step.
  Activations keys_values;
  int window = 0;               // a query at p sees no key at p - window or before; 0 for no limit
  bool sees_whole_run = false;  // a row also sees the later rows of its run; only in a drafter's pass
};

struct DeltaNetShape {
  int num_key_heads = 0;
  int num_value_heads = 0;  // value head j reads query and key head j % num_key_heads
  int head_size = 0;
  int conv_taps = 0;
  int max_drafts = 0;  // rows that a state has room to log

  [[nodiscard]] constexpr int conv_channels() const { return (2 * num_key_heads + num_value_heads) * head_size; }
  [[nodiscard]] constexpr int output_width() const { return num_value_heads * head_size; }
  [[nodiscard]] constexpr int input_width() const {
    return padded_width(conv_channels() + output_width() + 2 * num_value_heads);
  }
};

// Causal convolution, the gated delta rule, and the gated norm.
struct DeltaNetOp {
  DeltaNetShape shape;
  Activations input;                   // [rows][input_width]: queries, keys, values, z, alpha, beta
  const float* conv_weight = nullptr;  // [conv_channels][conv_taps]; the last tap is the current token's
  const float* decay_rate = nullptr;   // [num_value_heads]; log decay = decay_rate * softplus(alpha + decay_bias)
  const float* decay_bias = nullptr;   // [num_value_heads]
  const float* norm_weight = nullptr;  // [head_size]
  float epsilon = 0;
  PoolView states;     // Backend::delta_state_bytes each
  Activations output;  // [rows][output_width]
};

struct ExpertsShape {
  int width = 0;
  int num_experts = 0;
  int num_used = 0;
  int expert_width = 0;
  int shared_width = 0;  // 0 without a shared expert
};

// residual += the top experts' outputs, weighted by the softmax over their router logits (a tie goes to the lower
// index), + sigmoid(shared gate) * the shared expert's output. The input is stream.normed, which is then replaced.
struct ExpertsOp {
  ExpertsShape shape;
  const Matrix* router = nullptr;  // num_experts outputs, then the shared expert's gate if there is one
  const Matrix* gate_up = nullptr;
  const Matrix* down = nullptr;
  const Matrix* shared_gate_up = nullptr;
  const Matrix* shared_down = nullptr;
  Stream stream;
};

// A slot remembers its newest hidden rows by position: that of position p is row p % kInvariantRows of its item.
struct HiddenRows {
  Activations rows;  // [rows][width], of this step
  int width = 0;
  PoolView memory;  // [kInvariantRows][width] activations each
};

// output = [embedded ; N(the hidden row of the position before; norm_weight)]. That row is the one above within a run,
// the remembered one for a run's first, and zero before position 0.
struct PairOp {
  Activations embedded;  // [rows][width]
  HiddenRows hidden;
  const float* norm_weight = nullptr;
  float epsilon = 0;
  Activations output;  // [rows][2 * width]
};

// Chooses `num_drafts` drafts for every run, one after the other. With h the run's row first_row + i of `hidden`, and e
// the row of `markov_in` for the token before (for i = 0, that of the run's first row), draft first_index + i is
// sampled from head * h + markov_out * e, by steps 2 and 3 of SampleSettings with the draw of that draft. Its noise is
// that of the target's token id, so it is the very noise that verification will draw, and the two tend to agree.
struct DraftOp {
  const Matrix* head = nullptr;  // no more outputs than the vocabulary has
  Activations hidden;            // [rows][width]; every run has first_row + num_drafts rows or more
  int first_row = 0;
  int first_index = 1;
  int num_drafts = 1;
  const Matrix* markov_in = nullptr;  // a row of `rank` values for each of the target's tokens; or null, with no e
  const Matrix* markov_out = nullptr;
  // confidence = sigmoid(weight * [h ; e] + bias). Without a weight, it is the draft's share of the softmax (at
  // temperature 1) over the best kConfidenceTokens logits, at most 1.
  const float* confidence_weight = nullptr;
  const float* confidence_bias = nullptr;  // [1], or null
  const TokenId* token_ids = nullptr;      // the target's id for each of the head's outputs; null if they are the same
  // Left holding [runs][num_drafts][head's outputs]. It has room for max_outputs rows, and those are enough.
  float* logits = nullptr;
};

inline constexpr int kConfidenceTokens = 10;

struct Draft {
  TokenId token = 0;
  float confidence = 0;
};

}  // namespace outrider::kernels
