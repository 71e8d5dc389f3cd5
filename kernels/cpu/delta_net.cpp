// The delta rule token by token. A head's state stays in the cache through a run, so chunking would save little here.
#include <array>

#include "kernels/cpu/cpu_backend.h"

namespace outrider::kernels::cpu {
namespace {

constexpr int kMaxConvTaps = 8;

// A state is [value head][strip][key][kStripColumns], and then the last inputs as [head][conv_taps - 1][head_size].
int memory_size(const DeltaNetShape& shape) { return num_strips(shape.head_size) * shape.head_size * kStripColumns; }
int history_size(const DeltaNetShape& shape) { return (shape.conv_taps - 1) * shape.head_size; }
int num_conv_heads(const DeltaNetShape& shape) { return shape.conv_channels() / shape.head_size; }

}  // namespace

size_t CpuBackend::delta_state_bytes(const DeltaNetShape& shape) const {
  check_delta_net_shape(shape);
  if (shape.head_size > kMaxHeadSize || shape.conv_taps > kMaxConvTaps) {
    throw BackendError("the CPU runs delta nets with heads of up to " + std::to_string(kMaxHeadSize) +
                       " values and up to " + std::to_string(kMaxConvTaps) + " convolution taps");
  }
  return aligned_bytes(sizeof(float) * memory_size(shape) * shape.num_value_heads +
                       sizeof(float) * history_size(shape) * num_conv_heads(shape));
}

// Heads count through the queries, the keys and the values. The first two kinds are also scaled to their lengths.
void CpuBackend::convolve(const DeltaNetOp& op, int run, int head) const {
  const DeltaNetShape& shape = op.shape;
  const int size = shape.head_size;
  const int num_past = shape.conv_taps - 1;
  const Run& rows = step().runs[run];
  float* history = row_at(row_at(pool_item<float>(op.states, rows.slot), shape.num_value_heads, memory_size(shape)),
                          head, history_size(shape));
  if (rows.first_position == 0) std::fill_n(history, history_size(shape), 0.0F);
  const auto input_at = [&](int index) -> const float* {
    if (index < 0) return row_at(history, num_past + index, size);
    return row_at(row_at(floats(op.input), run_starts_[run] + index, shape.input_width()), head, size);
  };

  std::array<std::array<float, kMaxHeadSize>, kMaxConvTaps> weights;
  const float* by_channel = row_at(op.conv_weight, head, size * shape.conv_taps);
  for (int tap = 0; tap <= num_past; ++tap) {
    for (int i = 0; i < size; ++i) weights[tap][i] = by_channel[i * shape.conv_taps + tap];
  }

  const float length = head < shape.num_key_heads ? 1 / std::sqrt(static_cast<float>(size)) : 1;
  for (int index = 0; index < rows.num_rows; ++index) {
    float* result = row_at(row_at(workspace_.convolved, run_starts_[run] + index, shape.conv_channels()), head, size);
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
  for (int past = 0; past < num_past; ++past)
    std::copy_n(input_at(rows.num_rows - num_past + past), size, row_at(history, past, size));
}

void CpuBackend::apply_delta_rule(const DeltaNetOp& op, int run, int head) const {
  const DeltaNetShape& shape = op.shape;
  const int size = shape.head_size;
  const int key_head = head % shape.num_key_heads;
  const Run& rows = step().runs[run];
  float* memory = row_at(pool_item<float>(op.states, rows.slot), head, memory_size(shape));
  if (rows.first_position == 0) std::fill_n(memory, memory_size(shape), 0.0F);

  std::array<float, kMaxHeadSize> value{};  // zero up to a whole strip
  std::array<float, kMaxHeadSize> recalled;
  for (int row = run_starts_[run]; row < run_starts_[run] + rows.num_rows; ++row) {
    const float* convolved = row_at(workspace_.convolved, row, shape.conv_channels());
    const float* input = row_at(floats(op.input), row, shape.input_width());
    const auto [decay, beta] = reference::delta_gates(op, head, input);
    std::copy_n(row_at(convolved, 2 * shape.num_key_heads + head, size), size, value.begin());
    for (int column = 0; column < size; column += kStripColumns) {
      kernels_.apply_delta_rule({.memory = row_at(memory, column, size),
                                 .head_size = size,
                                 .query = row_at(convolved, key_head, size),
                                 .key = row_at(convolved, shape.num_key_heads + key_head, size),
                                 .value = &value[column],
                                 .decay = decay,
                                 .beta = beta,
                                 .output = &recalled[column]});
    }
    reference::rms_norm(recalled.data(), recalled.data(), op.norm_weight, size, op.epsilon);
    float* output = row_at(row_at(floats(op.output), row, shape.output_width()), head, size);
    std::copy_n(row_at(input + shape.conv_channels(), head, size), size, output);
    kernels_.apply_silu(output, size);
    for (int i = 0; i < size; ++i) output[i] *= recalled[i];
  }
}

void CpuBackend::delta_net(const DeltaNetOp& op) {
  const auto num_runs = static_cast<int>(step().runs.size());
  for_ranges(num_conv_heads(op.shape) * num_runs, 1, [&](int first, int end) {
    for (int task = first; task < end; ++task) convolve(op, task % num_runs, task / num_runs);
  });
  const int num_heads = op.shape.num_value_heads;
  pool().for_each(num_runs * num_heads, [&](int task) { apply_delta_rule(op, task / num_heads, task % num_heads); });
}

}  // namespace outrider::kernels::cpu
