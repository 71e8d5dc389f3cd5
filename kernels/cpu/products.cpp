// The ops that are one product with a matrix.
#include <array>

#include "kernels/cpu/cpu_backend.h"

namespace outrider::kernels::cpu {
namespace {

// Less work than this many values is quicker done than handed to another thread.
constexpr int kMinTaskValues = 8192;

int min_rows_per_task(int width) { return (kMinTaskValues + width - 1) / width; }

using TileResult = std::array<float, size_t{kTileRows} * kStripColumns>;

struct Strip {
  size_t part = 0;
  int first_row = 0;     // within the part
  int first_output = 0;  // within the matrix
  int num_outputs = 0;
};

Strip find_strip(const MatrixSpec& spec, int index) {
  Strip strip;
  for (; index >= num_strips(spec.parts[strip.part].num_outputs); ++strip.part) {
    index -= num_strips(spec.parts[strip.part].num_outputs);
    strip.first_output += spec.parts[strip.part].num_outputs;
  }
  strip.first_row = index * kStripColumns;
  strip.first_output += strip.first_row;
  strip.num_outputs = std::min(kStripColumns, spec.parts[strip.part].num_outputs - strip.first_row);
  return strip;
}

// The tile has the product's rows from number `first` on.
void multiply_tile(const VectorKernels& kernels, const Product& product, const Strip& strip, size_t first, int num_rows,
                   TileResult& result) {
  const std::span<const int> rows = product.input_rows.subspan(first, num_rows);
  const int width = product.matrix->spec().num_inputs;
  const DType type = product.matrix->spec().parts[strip.part].type;
  std::array<const void*, kTileRows> inputs;
  if (is_quantized(type)) {
    std::ranges::transform(rows, inputs.begin(),
                           [&](int row) { return row_at(product.input.groups, row, width / kGroupValues); });
  } else {
    std::ranges::transform(rows, inputs.begin(), [&](int row) { return row_at(product.input.values, row, width); });
  }
  kernels.multiply({.type = type,
                    .panels = product.matrix->panel(product.expert, strip.part, strip.first_row),
                    .num_panels = (strip.num_outputs + kernels.num_lanes - 1) / kernels.num_lanes,
                    .num_inputs = width,
                    .rows = inputs.data(),
                    .num_rows = num_rows,
                    .result = result.data()});
  for (int row = 0; product.terms.adapters != nullptr && row < num_rows; ++row) {
    product.terms.add(strip.part, first + row, strip.first_row,
                      std::span(row_at(result.data(), row, kStripColumns), strip.num_outputs));
  }
}

// gates = activation(gates, ups), with the biases added first.
void activate_tile(const VectorKernels& kernels, const Product& product, const Strip& strip, int num_rows,
                   TileResult& gates, TileResult& ups) {
  for (int row = 0; product.bias != nullptr && row < num_rows; ++row) {
    for (int i = 0; i < strip.num_outputs; ++i) {
      const float* pair = row_at(product.bias, strip.first_output + i, 2);
      gates[row * kStripColumns + i] += pair[0];
      ups[row * kStripColumns + i] += pair[1];
    }
  }
  const int count = num_rows * kStripColumns;
  const Activation activation = product.matrix->spec().activation;
  if (activation == Activation::kSilu) {
    kernels.apply_silu(gates.data(), count);
  } else {
    // The others are also a sigmoid times a factor.
    const bool is_gelu = activation == Activation::kGelu;
    for (int i = 0; i < count; ++i) {
      const float gate = is_gelu ? gates[i] : std::min(gates[i], kGateLimit);
      ups[i] = gate * (is_gelu ? ups[i] : std::clamp(ups[i], -kGateLimit, kGateLimit) + 1);
      gates[i] = is_gelu ? reference::gelu_logit(gate) : kGateSharpness * gate;
    }
    kernels.apply_sigmoid(gates.data(), count);
  }
  for (int i = 0; i < count; ++i) gates[i] *= ups[i];
}

void write_row(const Product& product, const Strip& strip, size_t index, float* values) {
  float* output = row_at(product.output, product.output_rows[index], product.output_width) + strip.first_output;
  if (product.bias != nullptr && !product.matrix->spec().gated) {
    reference::add_scaled(values, 1, product.bias + strip.first_output, strip.num_outputs);
  }
  if (product.weights != nullptr)
    return reference::add_scaled(output, product.weights[index], values, strip.num_outputs);
  std::copy_n(values, strip.num_outputs, output);
}

}  // namespace

size_t CpuBackend::matrix_bytes(const MatrixSpec& spec) const {
  check_matrix_spec(spec);
  return aligned_bytes(PackedMatrix(spec, kernels_.num_lanes, nullptr).num_bytes());
}

std::unique_ptr<Matrix> CpuBackend::load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                                std::byte* storage) {
  auto matrix = std::make_unique<PackedMatrix>(spec, kernels_.num_lanes, storage);
  matrix->pack(rows, pool());
  return matrix;
}

ProductInput CpuBackend::quantized(const float* values, int width, std::span<const int> rows) {
  const int num_groups = width / kGroupValues;
  for_ranges(static_cast<int>(rows.size()), min_rows_per_task(width), [&](int first, int end) {
    for (const int row : rows.subspan(first, end - first)) {
      kernels_.quantize(row_at(values, row, width), num_groups, row_at(workspace_.groups, row, num_groups));
    }
  });
  return {values, workspace_.groups};
}

ProductInput CpuBackend::input_for(const PackedMatrix& matrix, const float* values, std::span<const int> rows) {
  return matrix.has_quantized_part() ? quantized(values, matrix.spec().num_inputs, rows) : ProductInput{values};
}

// A strip's weights come from memory once, and stay in the cache while the tiles of rows pass by.
void CpuBackend::multiply_strips(const Product& product, int first_strip, int end_strip) const {
  const MatrixSpec& spec = product.matrix->spec();
  alignas(64) TileResult result{};
  alignas(64) TileResult up{};
  for (int index = first_strip; index < end_strip; ++index) {
    const Strip strip = find_strip(spec, index);
    for (size_t first = 0; first < product.input_rows.size(); first += kTileRows) {
      const auto num_rows = static_cast<int>(std::min<size_t>(kTileRows, product.input_rows.size() - first));
      multiply_tile(kernels_, product, strip, first, num_rows, result);
      if (spec.gated) {
        multiply_tile(kernels_, product, {1, strip.first_row, strip.first_output, strip.num_outputs}, first, num_rows,
                      up);
        activate_tile(kernels_, product, strip, num_rows, result, up);
      }
      for (int row = 0; row < num_rows; ++row)
        write_row(product, strip, first + row, row_at(result.data(), row, kStripColumns));
    }
  }
}

void CpuBackend::multiply_rows(const Matrix& matrix, const float* bias, const float* input, std::span<const int> rows,
                               float* output, int output_width, const float* weights, const MatrixAdapters* adapters) {
  if (rows.empty()) return;
  const Product product{.matrix = &packed(matrix),
                        .bias = bias,
                        .input = input_for(packed(matrix), input, rows),
                        .input_rows = rows,
                        .output = output,
                        .output_width = output_width,
                        .output_rows = counting_.data(),
                        .weights = weights,
                        .terms = reduce_rows(matrix, adapters, 0, {input, rows, rows.data()})};
  for_ranges(product.matrix->num_strips(), 1, [&](int first, int end) { multiply_strips(product, first, end); });
}

void CpuBackend::multiply_dense_rows(const Matrix& matrix, std::span<const float> input, float* output) {
  const auto num_rows = static_cast<int>(input.size() / matrix.spec().num_inputs);
  multiply_rows(matrix, nullptr, input.data(), first_rows(num_rows), output, matrix.spec().num_outputs());
}

void CpuBackend::multiply_adapted(const AdaptedProductOp& op, std::span<const int> rows, float* output,
                                  int output_width) {
  multiply_rows(*op.matrix, op.bias, floats(op.input), rows, output, output_width, /*weights=*/nullptr, op.adapters);
}

void CpuBackend::read_matrix_row(const Matrix& matrix, int row, std::span<float> values) const {
  packed(matrix).read_row(row, values);
}

void CpuBackend::normalize(const Stream& stream, int width) {
  for_ranges(step().num_rows(), min_rows_per_task(width), [&](int first, int end) {
    for (int row = first; row < end; ++row) reference::finish_stream_row(stream, row, width);
  });
}

void CpuBackend::embed(const Matrix& table, const Stream& stream) {
  const int width = table.spec().num_inputs;
  Stream afresh = stream;
  afresh.replaces = true;
  pool().for_each(step().num_rows(), [&](int row) {
    const std::span values(row_at(stream.residual, row, width), width);
    read_matrix_row(table, step().tokens[row], values);
    reference::add_stream_row(afresh, row, width, values.data());
  });
}

void CpuBackend::project(const Matrix& matrix, const float* bias, Activations input, Activations output) {
  multiply_rows(matrix, bias, floats(input), step_rows(), floats(output), padded_width(matrix.spec().num_outputs()));
}

void CpuBackend::project_into_stream(const Matrix& matrix, const float* bias, Activations input, const Stream& stream) {
  const int width = matrix.spec().num_outputs();
  if (reference::changes_branch(stream)) {
    multiply_rows(matrix, bias, floats(input), step_rows(), workspace_.branch, width);
    return add_to_stream(workspace_.branch, stream, width);
  }
  multiply_rows(matrix, bias, floats(input), step_rows(), stream.residual, width,
                stream.replaces ? nullptr : ones_.data());
  normalize(stream, width);
}

void CpuBackend::project_logits(const Matrix& head, const float* bias, Activations input, float* logits) {
  multiply_rows(head, bias, floats(input), step().output_rows, logits, head.spec().num_outputs());
}

}  // namespace outrider::kernels::cpu
