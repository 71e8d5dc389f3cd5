#include <algorithm>

#include "kernels/reference/math.h"
#include "kernels/reference/reference_backend.h"

namespace outrider::kernels {
namespace {

using reference::add_scaled;

// Returns SiLU of the causal convolution, [num_rows][channels]. `history` is the last conv_taps - 1 inputs, oldest
// first.
std::vector<float> convolve(const DeltaNetOp& op, const float* input, int num_rows, float* history, ThreadPool& pool) {
  const int channels = op.shape.conv_channels();
  const int taps = op.shape.conv_taps;
  std::vector<float> inputs(history, row_at(history, taps - 1, channels));
  for (int row = 0; row < num_rows; ++row) {
    const float* values = row_at(input, row, op.shape.input_width());
    inputs.insert(inputs.end(), values, values + channels);
  }
  std::copy_n(row_at(inputs.data(), num_rows, channels), (taps - 1) * channels, history);

  std::vector<float> result(static_cast<size_t>(num_rows) * channels);
  pool.for_each(num_rows, [&](int row) {
    for (int channel = 0; channel < channels; ++channel) {
      float sum = 0;
      for (int tap = 0; tap < taps; ++tap) {
        sum += op.conv_weight[channel * taps + tap] * row_at(inputs.data(), row + tap, channels)[channel];
      }
      row_at(result.data(), row, channels)[channel] = reference::silu(sum);
    }
  });
  return result;
}

std::vector<float> scaled_to_length(const float* x, int size, float length, float epsilon) {
  std::vector<float> result(size);
  add_scaled(result.data(), length / std::sqrt(reference::dot(x, x, size) + epsilon), x, size);
  return result;
}

// One token of one value head. `memory` is the head's state M, [key][value].
void apply_delta_rule(const DeltaNetOp& op, int head, const float* input, const float* convolved, float* memory,
                      float* output) {
  const DeltaNetShape& shape = op.shape;
  const int size = shape.head_size;
  const int key_head = head % shape.num_key_heads;
  const std::vector<float> query =
      scaled_to_length(row_at(convolved, key_head, size), size, 1 / std::sqrt(static_cast<float>(size)), op.epsilon);
  const std::vector<float> key =
      scaled_to_length(row_at(convolved, shape.num_key_heads + key_head, size), size, 1, op.epsilon);
  const float* value = row_at(convolved, 2 * shape.num_key_heads + head, size);
  const float* z = row_at(input + shape.conv_channels(), head, size);
  const auto [decay, beta] = reference::delta_gates(op, head, input);

  // M = decay * M; error = v - M'k; M += beta * k error'; output = M'q.
  for (int i = 0; i < size * size; ++i) memory[i] *= decay;
  std::vector<float> error(value, value + size);
  for (int i = 0; i < size; ++i) add_scaled(error.data(), -key[i], row_at(memory, i, size), size);
  for (int i = 0; i < size; ++i) add_scaled(row_at(memory, i, size), beta * key[i], error.data(), size);
  std::fill_n(output, size, 0.0F);
  for (int i = 0; i < size; ++i) add_scaled(output, query[i], row_at(memory, i, size), size);

  reference::rms_norm(output, output, op.norm_weight, size, op.epsilon);
  for (int i = 0; i < size; ++i) output[i] *= reference::silu(z[i]);
}

// A state is each value head's M, then the convolution's last inputs, and then the logged rows of input.
size_t committed_size(const DeltaNetShape& shape) {
  return static_cast<size_t>(shape.output_width()) * shape.head_size +
         static_cast<size_t>(shape.conv_channels()) * (shape.conv_taps - 1);
}

void advance(const DeltaNetOp& op, const float* input, int num_rows, float* state, float* output, ThreadPool& pool) {
  const DeltaNetShape& shape = op.shape;
  const int size = shape.head_size;
  float* history = row_at(state, shape.num_value_heads, size * size);
  const std::vector<float> convolved = convolve(op, input, num_rows, history, pool);
  pool.for_each(shape.num_value_heads, [&](int head) {
    for (int row = 0; row < num_rows; ++row) {
      apply_delta_rule(op, head, row_at(input, row, shape.input_width()),
                       row_at(convolved.data(), row, shape.conv_channels()), row_at(state, head, size * size),
                       row_at(row_at(output, row, shape.output_width()), head, size));
    }
  });
}

}  // namespace

reference::DeltaGates reference::delta_gates(const DeltaNetOp& op, int head, const float* input) {
  const float* alphas = input + op.shape.conv_channels() + op.shape.output_width();
  const float* betas = alphas + op.shape.num_value_heads;
  return {std::exp(op.decay_rate[head] * softplus(alphas[head] + op.decay_bias[head])), sigmoid(betas[head])};
}

size_t ReferenceBackend::delta_state_bytes(const DeltaNetShape& shape) const {
  check_delta_net_shape(shape);
  return aligned_bytes(sizeof(float) * committed_size(shape) + sizeof(float) * shape.max_drafts * shape.input_width());
}

void ReferenceBackend::delta_net(const DeltaNetOp& op) {
  const DeltaNetShape& shape = op.shape;
  check_logged_drafts(shape, step());
  const float* input = floats(op.input);
  float* output = floats(op.output);
  for (const Run& run : step().runs) {
    auto* state = pool_item<float>(op.states, run.slot);
    float* log = state + committed_size(shape);
    if (run.first_position == 0) {
      std::fill(state, log, 0.0F);
    } else if (run.num_accepted_drafts > 0) {
      std::vector<float> unused(static_cast<size_t>(run.num_accepted_drafts) * shape.output_width());
      advance(op, log, run.num_accepted_drafts, state, unused.data(), pool());
    }
    const int num_committed = run.num_rows - run.num_drafts;
    advance(op, input, num_committed, state, output, pool());
    if (run.num_drafts > 0) {
      const float* drafts = row_at(input, num_committed, shape.input_width());
      std::vector<float> tentative(state, log);
      advance(op, drafts, run.num_drafts, tentative.data(), row_at(output, num_committed, shape.output_width()),
              pool());
      std::copy_n(drafts, run.num_drafts * shape.input_width(), log);
    }
    input = row_at(input, run.num_rows, shape.input_width());
    output = row_at(output, run.num_rows, shape.output_width());
  }
}

}  // namespace outrider::kernels
