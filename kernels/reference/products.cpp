// Matrices, and the ops that are one product with a matrix.
#include <algorithm>

#include "kernels/reference/dequantize.h"
#include "kernels/reference/math.h"
#include "kernels/reference/reference_backend.h"

namespace outrider::kernels {
namespace {

using reference::dot;

constexpr int kOutputsPerTask = 64;

// The file's own blocks, as [expert][part][row].
class StoredMatrix final : public Matrix {
 public:
  StoredMatrix(const MatrixSpec& spec, std::byte* storage) : Matrix(spec), storage_(storage) {
    for (const MatrixPart& part : spec.parts) {
      const size_t row_bytes = dtype_bytes(part.type, spec.num_inputs);
      for (int row = 0; row < part.num_outputs; ++row) {
        rows_.push_back({part.type, expert_bytes_});
        expert_bytes_ += row_bytes;
      }
    }
  }

  // Rows count through all the parts.
  [[nodiscard]] std::byte* row_data(int expert, int row) const {
    return storage_ + expert * expert_bytes_ + rows_.at(row).offset_bytes;
  }
  void read_row(int expert, int row, std::span<float> values) const {
    dequantize(rows_.at(row).type, row_data(expert, row), values);
  }

 private:
  struct Row {
    DType type;
    size_t offset_bytes;
  };

  std::byte* storage_;
  std::vector<Row> rows_;
  size_t expert_bytes_ = 0;
};

std::span<const float> first_rows(Activations input, int num_rows, const Matrix& matrix) {
  return {floats(input), static_cast<size_t>(num_rows) * matrix.spec().num_inputs};
}

}  // namespace

size_t ReferenceBackend::matrix_bytes(const MatrixSpec& spec) const {
  check_matrix_spec(spec);
  size_t expert_bytes = 0;
  for (const MatrixPart& part : spec.parts) expert_bytes += dtype_bytes(part.type, spec.num_inputs) * part.num_outputs;
  return aligned_bytes(expert_bytes * spec.num_experts);
}

std::unique_ptr<Matrix> ReferenceBackend::load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                                      std::byte* storage) {
  auto matrix = std::make_unique<StoredMatrix>(spec, storage);
  pool().for_each(spec.num_experts, [&](int expert) {
    std::byte* at = matrix->row_data(expert, 0);
    for (size_t part = 0; part < spec.parts.size(); ++part) {
      const size_t num_bytes = dtype_bytes(spec.parts[part].type, spec.num_inputs) * spec.parts[part].num_outputs;
      at = std::copy_n(rows[part].data + expert * rows[part].expert_stride_bytes, num_bytes, at);
    }
  });
  return matrix;
}

std::vector<float> ReferenceBackend::multiply(const Matrix& matrix, int expert, const float* bias,
                                              std::span<const float> input, const AdapterTerms& terms) {
  const auto& stored = static_cast<const StoredMatrix&>(matrix);
  const bool gated = matrix.spec().gated;
  const int num_inputs = matrix.spec().num_inputs;
  const int num_outputs = matrix.spec().num_outputs();
  const int num_rows = static_cast<int>(input.size() / num_inputs);
  std::vector<float> result(static_cast<size_t>(num_rows) * num_outputs);
  if (num_rows == 0) return result;
  const auto bias_at = [bias](int index) { return bias != nullptr ? bias[index] : 0; };
  pool().for_each((num_outputs + kOutputsPerTask - 1) / kOutputsPerTask, [&](int task) {
    std::vector<float> weights(num_inputs);
    std::vector<float> up_weights(num_inputs);
    for (int output = task * kOutputsPerTask; output < std::min((task + 1) * kOutputsPerTask, num_outputs); ++output) {
      stored.read_row(expert, output, weights);
      if (gated) stored.read_row(expert, num_outputs + output, up_weights);
      for (int row = 0; row < num_rows; ++row) {
        const float* x = row_at(input.data(), row, num_inputs);
        float y = dot(weights.data(), x, num_inputs) + terms.term(row, output);
        if (gated) {
          const float up =
              dot(up_weights.data(), x, num_inputs) + terms.term(row, num_outputs + output) + bias_at(2 * output + 1);
          y = reference::activate(matrix.spec().activation, y + bias_at(2 * output), up);
        } else {
          y += bias_at(output);
        }
        row_at(result.data(), row, num_outputs)[output] = y;
      }
    }
  });
  return result;
}

std::vector<float> ReferenceBackend::multiply(const Matrix& matrix, const MatrixAdapters* adapters, int expert,
                                              const float* bias, std::span<const float> input,
                                              std::span<const int> step_rows) {
  std::vector<int> input_rows(step_rows.size());
  std::iota(input_rows.begin(), input_rows.end(), 0);
  return multiply(matrix, expert, bias, input,
                  reduce_rows(matrix, adapters, expert, {input.data(), input_rows, step_rows.data()}));
}

void ReferenceBackend::multiply_adapted(const AdaptedProductOp& op, std::span<const int> rows, float* output,
                                        int output_width) {
  const int num_inputs = op.matrix->spec().num_inputs;
  const int num_outputs = op.matrix->spec().num_outputs();
  std::vector<float> input;
  for (const int row : rows)
    std::copy_n(row_at(floats(op.input), row, num_inputs), num_inputs, std::back_inserter(input));
  const std::vector<float> result = multiply(*op.matrix, op.adapters, 0, op.bias, input, rows);
  for (int i = 0; i < std::ssize(rows); ++i) {
    std::copy_n(row_at(result.data(), i, num_outputs), num_outputs, row_at(output, i, output_width));
  }
}

void ReferenceBackend::read_matrix_row(const Matrix& matrix, int row, std::span<float> values) const {
  static_cast<const StoredMatrix&>(matrix).read_row(0, row, values);
}

void ReferenceBackend::multiply_dense_rows(const Matrix& matrix, std::span<const float> input, float* output) {
  std::ranges::copy(multiply(matrix, 0, nullptr, input), output);
}

void ReferenceBackend::normalize(const Stream& stream, int width) {
  for (int row = 0; row < step().num_rows(); ++row) reference::finish_stream_row(stream, row, width);
}

void ReferenceBackend::embed(const Matrix& table, const Stream& stream) {
  const int width = table.spec().num_inputs;
  Stream afresh = stream;
  afresh.replaces = true;
  for (int row = 0; row < step().num_rows(); ++row) {
    const std::span values(row_at(stream.residual, row, width), width);
    read_matrix_row(table, step().tokens[row], values);
    reference::add_stream_row(afresh, row, width, values.data());
  }
}

void ReferenceBackend::project(const Matrix& matrix, const float* bias, Activations input, Activations output) {
  const int width = matrix.spec().num_outputs();
  const std::vector<float> result = multiply(matrix, 0, bias, first_rows(input, step().num_rows(), matrix));
  for (int row = 0; row < step().num_rows(); ++row) {
    std::copy_n(row_at(result.data(), row, width), width, row_at(floats(output), row, padded_width(width)));
  }
}

void ReferenceBackend::project_into_stream(const Matrix& matrix, const float* bias, Activations input,
                                           const Stream& stream) {
  const std::vector<float> result = multiply(matrix, 0, bias, first_rows(input, step().num_rows(), matrix));
  add_to_stream(result.data(), stream, matrix.spec().num_outputs());
}

void ReferenceBackend::project_logits(const Matrix& head, const float* bias, Activations input, float* logits) {
  const int width = head.spec().num_inputs;
  std::vector<float> chosen_rows;
  for (const int row : step().output_rows) {
    chosen_rows.insert(chosen_rows.end(), row_at(floats(input), row, width), row_at(floats(input), row + 1, width));
  }
  std::ranges::copy(multiply(head, 0, bias, chosen_rows), logits);
}

}  // namespace outrider::kernels
