// The arguments of each op. kernels/reference/ defines their mathematics.
//
// Every pointer is to the backend's memory, aligned to 256 bytes. Per-row buffers are dense, row after row, and have
// room for StepLimits::max_rows rows: a backend may scribble on rows past the step's last.
// N(x; w) = w * x / sqrt(mean(x^2) + epsilon).
#pragma once

#include <cstddef>

#include "kernels/matrix.h"
#include "kernels/step.h"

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
  // With b what the op brings: residual = (residual + N(gain * b; branch_norm)) * scale[0]. Without a branch_norm there
  // is no N, and without a scale no product. Backend::normalize ignores all three.
  float gain = 1;
  const float* branch_norm = nullptr;
  const float* scale = nullptr;
};

// The width of what Backend::project writes: the matrix's outputs, padded with unspecified values.
constexpr int padded_width(int num_outputs) { return (num_outputs + 7) / 8 * 8; }

struct AttentionShape {
  int num_heads = 0;
  int num_kv_heads = 0;  // query head h reads KV head h / (num_heads / num_kv_heads)
  int head_size = 0;     // a multiple of 8
  bool gated = false;    // each query head is followed by head_size gate values; output *= sigmoid(gate)
  // If not 0, a query at p sees no key at p - ring_window or before, and the cache is a ring in the run's slot rather
  // than the pages of its table. The ring is ring_pages(shape) pages end to end, and position p lies in page
  // p / kPageTokens % ring_pages(shape). A run may be longer than the ring.
  int ring_window = 0;
  bool is_bidirectional = false;  // every run starts at position 0, and each row sees all of its run
  DType key_type = DType::kF16;   // of the cache: F16, BF16, Q8_0 or Q4_0, in blocks along a head
  DType value_type = DType::kF16;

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

// There is room past the window for a run's drafts, so that rejecting them loses no key that is still needed.
constexpr int ring_pages(const AttentionShape& shape) {
  return (shape.ring_window + kMaxDrafts + kPageTokens - 1) / kPageTokens;
}

// One layer's share of a pool. Item i (a page or a slot) starts at base + i * stride_bytes, and its layout is the
// backend's own. Both are multiples of 256. The memory was zero when the pool got it, and only this op writes it.
struct PoolView {
  std::byte* base = nullptr;
  size_t stride_bytes = 0;
};

// Per-head norms, RoPE, writing the new keys and values to the cache, then causal attention.
struct AttentionOp {
  AttentionShape shape;
  Activations input;                  // [rows][input_width]: queries (and gates), keys, values
  const float* query_norm = nullptr;  // [head_size], or null for no norm
  const float* key_norm = nullptr;    // likewise
  float epsilon = 0;
  Rope rope;
  float score_scale = 0;
  PoolView pages;      // Backend::kv_page_bytes each; for a ring, the slots
  Activations output;  // [rows][output_width]

  // If set, this is [rows][2 * num_kv_heads * head_size] and `input` is [rows][query_width]. With no `input` the op
  // only writes the cache, which it may do with the drafter's shape in any step.
  Activations keys_values;
  int window = 0;               // a query at p sees no key at p - window or before; 0 for no limit
  bool sees_whole_run = false;  // a row also sees the later rows of its run; only in a drafter's pass

  const float* sinks = nullptr;  // [num_heads], or null: one more score in each softmax, unscaled and with no value
  bool norms_values = false;     // each head of values becomes N(v; 1)
  // `input` is [rows][query_width], and the cache is another layer's. If that is a ring and the step has a run of more
  // than kInvariantRows rows, it is the ring that was written last.
  bool reads_only = false;
  bool sees_only_earlier = false;  // with reads_only: a query at p > 0 does not see the key at p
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

struct ExpertAdapters;  // adapter_ops.h

// residual += the top experts' outputs, weighted by the softmax over their router logits (a tie goes to the lower
// index), + sigmoid(shared gate) * the shared expert's output. The input is stream.normed, which is then replaced.
// The whole sum is what Stream calls b.
struct ExpertsOp {
  ExpertsShape shape;
  const Matrix* router = nullptr;  // num_experts outputs, then the shared expert's gate if there is one
  const Matrix* gate_up = nullptr;
  const Matrix* down = nullptr;
  const Matrix* shared_gate_up = nullptr;
  const Matrix* shared_down = nullptr;
  Stream stream;

  // Each may be null. They are of the routed experts.
  Activations router_input;              // [rows][width], for the router in place of stream.normed
  const float* router_bias = nullptr;    // [num_experts]; only without a shared expert, as the next two
  const float* gate_up_bias = nullptr;   // [num_experts][expert_width][gate, up]
  const float* down_bias = nullptr;      // [num_experts][width]
  const float* expert_scales = nullptr;  // [num_experts]; multiplies an expert's weight after the softmax
  const ExpertAdapters* adapters = nullptr;
};

// rows = activation(rows, factors), in place. Without factors, they count as 1.
struct ActivateOp {
  Activation activation = Activation::kGelu;
  Activations rows;  // [rows][width]
  int width = 0;
  Activations factors;  // aligned to 16 bytes, in rows `factor_stride` values apart
  int factor_stride = 0;
};

// For each slice of `slice_width` values: slice = (N(projection_gain * slice; norm_weight) + sqrt(slice_width) * the
// same slice of the table's row for the token) / sqrt(2), in place.
struct LayerInputsOp {
  const Matrix* table = nullptr;
  Activations rows;  // [rows][the table's num_inputs]
  int slice_width = 0;
  float projection_gain = 1;
  const float* norm_weight = nullptr;  // [slice_width]
  float epsilon = 0;
};

// A slot remembers its newest hidden rows by position: that of position p is row p % kInvariantRows of its item.
struct HiddenRows {
  Activations rows;  // [rows][width], of this step
  int width = 0;
  PoolView memory;  // [kInvariantRows][width] activations each
};

// output = [embedded ; N(the hidden row of the position before; norm_weight)]. That row is the one above within a run,
// the remembered one for a run's first, and zero before position 0. Without a norm_weight it is left as it is.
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
