// The delta rule token by token. A head's state stays in the cache through a run, so chunking would save little here.
#include <array>
#include <utility>

#include "kernels/cpu/cpu_backend.h"

namespace outrider::kernels::cpu {
namespace {

constexpr int kMaxConvTaps = 8;

int memory_size(const DeltaNetShape& shape) { return num_strips(shape.head_size) * shape.head_size * kStripColumns; }
int num_conv_heads(const DeltaNetShape& shape) { return shape.conv_channels() / shape.head_size; }

// Where the parts of a state start, in floats. Drafts are logged as they came in, so folding them repeats the very
// arithmetic of plain decoding, within the pass over the state that the next run makes anyway.
struct StateLayout {
  explicit StateLayout(const DeltaNetShape& shape)
      : head_inputs_size((shape.conv_taps - 1 + shape.max_drafts) * shape.head_size),
        inputs(static_cast<size_t>(shape.num_value_heads) * memory_size(shape)),
        gates(inputs + static_cast<size_t>(num_conv_heads(shape)) * head_inputs_size),
        size(gates + size_t{2} * shape.num_value_heads * shape.max_drafts) {}

  int head_inputs_size;
  // At 0: [value head][strip][key][kStripColumns].
  size_t inputs;  // [head][conv_taps - 1 committed rows, then max_drafts logged ones][head_size]
  size_t gates;   // [value head][max_drafts] of DeltaGates
  size_t size;
};

// At position 0, whatever is logged is another sequence's.
int num_folded_rows(const Run& run) { return run.first_position == 0 ? 0 : run.num_accepted_drafts; }

}  // namespace

size_t CpuBackend::delta_state_bytes(const DeltaNetShape& shape) const {
  check_delta_net_shape(shape);
  if (shape.head_size > kMaxHeadSize || shape.conv_taps > kMaxConvTaps) {
    throw BackendError("the CPU runs delta nets with heads of up to " + std::to_string(kMaxHeadSize) +
                       " values and up to " + std::to_string(kMaxConvTaps) + " convolution taps");
  }
  return aligned_bytes(sizeof(float) * StateLayout(shape).size);
}

std::vector<StateRange> CpuBackend::lasting_ranges(const DeltaNetShape& shape) const {
  const StateLayout layout(shape);
  std::vector<StateRange> ranges{{0, sizeof(float) * layout.inputs}};
  for (size_t head = 0; std::cmp_less(head, num_conv_heads(shape)); ++head) {
    ranges.push_back({sizeof(float) * (layout.inputs + head * layout.head_inputs_size),
                      sizeof(float) * (shape.conv_taps - 1) * shape.head_size});
  }
  return ranges;
}

float* CpuBackend::convolved_row(const DeltaNetShape& shape, int run, int index) const {
  if (index < 0) return row_at(workspace_.folded, (run + 1) * shape.max_drafts + index, shape.conv_channels());
  return row_at(workspace_.convolved, run_starts_[run] + index, shape.conv_channels());
}

// Heads count through the queries, the keys and the values. The first two kinds are also scaled to their lengths.
void CpuBackend::convolve(const DeltaNetOp& op, int run, int head) const {
  const DeltaNetShape& shape = op.shape;
  const int size = shape.head_size;
  const int num_past = shape.conv_taps - 1;
  const Run& rows = step().runs[run];
  const int num_folded = num_folded_rows(rows);
  const StateLayout layout(shape);
  float* history = row_at(pool_item<float>(op.states, rows.slot) + layout.inputs, head, layout.head_inputs_size);
  if (rows.first_position == 0) std::fill_n(history, num_past * size, 0.0F);
  const auto input_at = [&](int index) -> const float* {
    if (index < 0) return row_at(history, num_past + num_folded + index, size);
    return row_at(row_at(floats(op.input), run_starts_[run] + index, shape.input_width()), head, size);
  };

  std::array<std::array<float, kMaxHeadSize>, kMaxConvTaps> weights;
  const float* by_channel = row_at(op.conv_weight, head, size * shape.conv_taps);
  for (int tap = 0; tap <= num_past; ++tap) {
    for (int i = 0; i < size; ++i) weights[tap][i] = by_channel[i * shape.conv_taps + tap];
  }

  const float length = head < shape.num_key_heads ? 1 / std::sqrt(static_cast<float>(size)) : 1;
  for (int index = -num_folded; index < rows.num_rows; ++index) {
    float* result = row_at(convolved_row(shape, run, index), head, size);
    std::fill_n(result, size, 0.0F);
    for (int tap = 0; tap <= num_past; ++tap) {
      const float* input = input_at(index - num_past + tap);
      for (int i = 0; i < size; ++i) result[i] += weights[tap][i] * input[i];
    }
    kernels_.apply_silu(result, size);
    if (head >= 2 * shape.num_key_heads) continue;
    const float factor = length / std::sqrt(reference::dot(result, result, size) + op.epsilon);
    for (int i = 0; i < size; ++i) result[i] *= factor;
  }
  // Rows only move towards the start, so none is overwritten before it is read.
  const int num_kept = num_past + rows.num_drafts;
  for (int i = 0; i < num_kept; ++i)
    std::copy_n(input_at(rows.num_rows - num_kept + i), size, row_at(history, i, size));
}

void CpuBackend::apply_delta_rule(const DeltaNetOp& op, int run, int head) const {
  const DeltaNetShape& shape = op.shape;
  const int size = shape.head_size;
  const int key_head = head % shape.num_key_heads;
  const Run& rows = step().runs[run];
  auto* state = pool_item<float>(op.states, rows.slot);
  float* memory = row_at(state, head, memory_size(shape));
  auto* logged_gates =
      row_at(reinterpret_cast<reference::DeltaGates*>(state + StateLayout(shape).gates), head, shape.max_drafts);
  if (rows.first_position == 0) std::fill_n(memory, memory_size(shape), 0.0F);

  std::array<float, kMaxHeadSize> value{};  // zero up to a whole strip
  std::array<float, kMaxHeadSize> recalled;
  const auto advance = [&](int index, reference::DeltaGates gates) {
    const float* convolved = convolved_row(shape, run, index);
    std::copy_n(row_at(convolved, 2 * shape.num_key_heads + head, size), size, value.begin());
    for (int column = 0; column < size; column += kStripColumns) {
      kernels_.apply_delta_rule({.memory = row_at(memory, column, size),
                                 .head_size = size,
                                 .query = row_at(convolved, key_head, size),
                                 .key = row_at(convolved, shape.num_key_heads + key_head, size),
                                 .value = &value[column],
                                 .decay = gates.decay,
                                 .beta = gates.beta,
                                 .output = &recalled[column]});
    }
  };
  const int num_folded = num_folded_rows(rows);
  for (int i = 0; i < num_folded; ++i) advance(i - num_folded, logged_gates[i]);

  const int num_committed = rows.num_rows - rows.num_drafts;
  for (int index = 0; index < rows.num_rows; ++index) {
    const int row = run_starts_[run] + index;
    const float* input = row_at(floats(op.input), row, shape.input_width());
    const reference::DeltaGates gates = reference::delta_gates(op, head, input);
    if (index == num_committed) {
      thread_local std::vector<float> tentative;  // one head's, so it never leaves the cache
      tentative.assign(memory, memory + memory_size(shape));
      memory = tentative.data();
    }
    if (index >= num_committed) logged_gates[index - num_committed] = gates;
    advance(index, gates);
    reference::rms_norm(recalled.data(), recalled.data(), op.norm_weight, size, op.epsilon);
    float* output = row_at(row_at(floats(op.output), row, shape.output_width()), head, size);
    std::copy_n(row_at(input + shape.conv_channels(), head, size), size, output);
    kernels_.apply_silu(output, size);
    for (int i = 0; i < size; ++i) output[i] *= recalled[i];
  }
}

void CpuBackend::delta_net(const DeltaNetOp& op) {
  check_logged_drafts(op.shape, step());
  const auto num_runs = static_cast<int>(step().runs.size());
  for_ranges(num_conv_heads(op.shape) * num_runs, 1, [&](int first, int end) {
    for (int task = first; task < end; ++task) convolve(op, task % num_runs, task / num_runs);
  });
  const int num_heads = op.shape.num_value_heads;
  pool().for_each(num_runs * num_heads, [&](int task) { apply_delta_rule(op, task / num_heads, task % num_heads); });
}

}  // namespace outrider::kernels::cpu
