#include "kernels/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/backend.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/reference/dequantize.h"

namespace outrider::kernels::cpu {
namespace {

// How many FP16 or BF16 fields a block starts with. Words follow, and then perhaps one more such field.
size_t num_leading_halves(DType type) {
  if (type == DType::kQ4_K || type == DType::kQ5_K) return 2;
  return type == DType::kF32 || type == DType::kQ6_K ? 0 : 1;
}

// Calls visit(offset, size) for each field of `num_bytes` of a row, with the size as a compile-time constant.
template <typename Visit>
void for_each_field(DType type, size_t num_bytes, const Visit& visit) {
  constexpr std::integral_constant<size_t, 2> kHalf;
  constexpr std::integral_constant<size_t, 4> kWord;
  const size_t block_bytes = dtype_info(type).block_bytes;
  const size_t leading_bytes = kHalf * num_leading_halves(type);
  for (size_t block = 0; block < num_bytes; block += block_bytes) {
    size_t at = block;
    for (; at < block + leading_bytes; at += kHalf) visit(at, kHalf);
    for (; at + kWord <= block + block_bytes; at += kWord) visit(at, kWord);
    if (at < block + block_bytes) visit(at, kHalf);
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixSpec& spec, int num_lanes, std::byte* storage)
    : Matrix(spec), num_lanes_(num_lanes), storage_(storage) {
  for (const MatrixPart& part : spec.parts) {
    const int num_panels = (part.num_outputs + num_lanes - 1) / num_lanes;
    part_offsets_bytes_.push_back(expert_bytes_);
    expert_bytes_ += dtype_bytes(part.type, spec.num_inputs) * num_lanes * num_panels;
  }
}

bool PackedMatrix::has_quantized_part() const {
  return std::ranges::any_of(spec().parts, is_quantized, &MatrixPart::type);
}

int PackedMatrix::num_strips() const {
  int total = 0;
  for (const MatrixPart& part : spec().parts) total += cpu::num_strips(part.num_outputs);
  return spec().gated ? total / 2 : total;
}

std::byte* PackedMatrix::panel(int expert, size_t part, int row) const {
  const size_t row_bytes = dtype_bytes(spec().parts[part].type, spec().num_inputs);
  return storage_ + expert * expert_bytes_ + part_offsets_bytes_[part] + (row - row % num_lanes_) * row_bytes;
}

void PackedMatrix::pack(std::span<const HostRows> rows, ThreadPool& pool) {
  for (size_t part = 0; part < spec().parts.size(); ++part) {
    const MatrixPart& shape = spec().parts[part];
    const size_t row_bytes = dtype_bytes(shape.type, spec().num_inputs);
    const size_t num_lanes = num_lanes_;
    const int num_panels = (shape.num_outputs + num_lanes_ - 1) / num_lanes_;
    pool.for_each(spec().num_experts * num_panels, [&](int task) {
      const int expert = task / num_panels;
      const int first_row = task % num_panels * num_lanes_;
      const size_t num_rows = std::min(num_lanes_, shape.num_outputs - first_row);
      const std::byte* from = rows[part].data + expert * rows[part].expert_stride_bytes + first_row * row_bytes;
      std::byte* to = panel(expert, part, first_row);
      if (num_rows < num_lanes) std::memset(to, 0, row_bytes * num_lanes);
      for_each_field(shape.type, row_bytes, [=](size_t at, auto size) {
        for (size_t lane = 0; lane < num_rows; ++lane)
          std::memcpy(to + at * num_lanes + lane * size, from + lane * row_bytes + at, size);
      });
    });
  }
}

void PackedMatrix::read_row(int row, std::span<float> values) const {
  if (row < 0 || row >= spec().num_outputs()) throw BackendError("the matrix has no row " + std::to_string(row));
  size_t part = 0;
  for (; row >= spec().parts[part].num_outputs; ++part) row -= spec().parts[part].num_outputs;
  const DType type = spec().parts[part].type;
  const size_t lane = row % num_lanes_;
  constexpr size_t kChunkValues = 256;  // whole blocks of every type
  std::array<std::byte, kChunkValues * sizeof(float)> blocks{};
  const std::byte* from = panel(0, part, row);
  for (size_t first = 0; first < values.size(); first += kChunkValues) {
    const std::span<float> chunk = values.subspan(first, std::min(kChunkValues, values.size() - first));
    const size_t chunk_bytes = dtype_bytes(type, std::ssize(chunk));
    for_each_field(type, chunk_bytes,
                   [&](size_t at, auto size) { std::memcpy(&blocks[at], from + at * num_lanes_ + lane * size, size); });
    dequantize(type, blocks.data(), chunk);
    from += chunk_bytes * num_lanes_;
  }
}

}  // namespace outrider::kernels::cpu
