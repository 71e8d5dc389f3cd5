// Ops that take each row on its own, and are too small a share of a step to need vector kernels.
#include "kernels/host/host_backend.h"
#include "kernels/reference/math.h"

namespace outrider::kernels {

void HostBackend::cap_logits(float* logits, int num_tokens, float cap) {
  constexpr size_t kValuesPerTask = 8192;  // so that even one row is shared out
  const size_t num_values = step_.output_rows.size() * num_tokens;
  pool_.for_each(static_cast<int>((num_values + kValuesPerTask - 1) / kValuesPerTask), [&](size_t task) {
    for (size_t i = task * kValuesPerTask; i < std::min((task + 1) * kValuesPerTask, num_values); ++i) {
      logits[i] = cap * std::tanh(logits[i] / cap);
    }
  });
}

// The host's other ops end with this one, so it also obeys Stream::replaces.
void HostBackend::add_to_stream(const float* rows, const Stream& stream, int width) {
  pool_.for_each(step_.num_rows(),
                 [&](int row) { reference::add_stream_row(stream, row, width, row_at(rows, row, width)); });
}

void HostBackend::activate(const ActivateOp& op) {
  pool_.for_each(step_.num_rows(), [&](int row) {
    float* values = row_at(floats(op.rows), row, op.width);
    const float* factors = op.factors.data != nullptr ? row_at(floats(op.factors), row, op.factor_stride) : nullptr;
    for (int i = 0; i < op.width; ++i) {
      values[i] = reference::activate(op.activation, values[i], factors != nullptr ? factors[i] : 1);
    }
  });
}

void HostBackend::mix_layer_inputs(const LayerInputsOp& op) {
  const int width = op.table->spec().num_inputs;
  const float table_gain = std::sqrt(static_cast<float>(op.slice_width));
  pool_.for_each(step_.num_rows(), [&](int row) {
    std::vector<float> looked_up(width);
    read_matrix_row(*op.table, step_.tokens[row], looked_up);
    float* values = row_at(floats(op.rows), row, width);
    for (int i = 0; i < width; ++i) values[i] *= op.projection_gain;
    for (float* slice = values; slice < values + width; slice += op.slice_width) {
      reference::rms_norm(slice, slice, op.norm_weight, op.slice_width, op.epsilon);
    }
    for (int i = 0; i < width; ++i) values[i] = (values[i] + table_gain * looked_up[i]) / std::numbers::sqrt2_v<float>;
  });
}

}  // namespace outrider::kernels
