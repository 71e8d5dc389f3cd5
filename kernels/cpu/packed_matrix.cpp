#include "kernels/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "kernels/backend.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/reference/dequantize.h"

namespace outrider::kernels::cpu {
namespace {

// Where a block's bytes, its 16-bit fields and its 32-bit words lie in the file, listed in their packed order.
class BlockFields {
 public:
  explicit BlockFields(DType type) : block_bytes_(dtype_info(type).block_bytes) {
    using enum DType;
    switch (type) {
      case kF32:
        add_words(0, block_bytes_);
        break;
      case kMXFP4:
        bytes_ = {0};
        add_words(1, block_bytes_);
        break;
      case kQ4_1:
      case kQ5_1:
      case kQ4_K:
      case kIQ4_XS:
        halves_ = {0, 2};
        add_words(4, block_bytes_);
        break;
      case kQ2_K:
        halves_ = {80, 82};
        add_words(0, 80);
        break;
      case kQ3_K:
        halves_ = {108};
        add_words(96, 108);
        add_word_pairs(32, 0);
        add_words(64, 96);
        break;
      case kQ5_K:
        halves_ = {0, 2};
        add_words(4, 16);
        add_word_pairs(48, 16);
        add_words(80, block_bytes_);
        break;
      case kQ6_K:
        halves_ = {208};
        add_words(192, 208);
        for (size_t half = 0; half < 2; ++half) {
          add_word_pairs(64 * half, 128 + 32 * half);
          add_words(64 * half + 32, 64 * half + 64);
        }
        break;
      default:
        halves_ = {0};
        add_words_after_unit(type);
    }
  }

  // Calls visit(offset in the file, packed offset, size) for each field of a row, the size being a constant.
  template <typename Visit>
  void for_each(size_t row_bytes, const Visit& visit) const {
    constexpr std::integral_constant<size_t, 1> kByte;
    constexpr std::integral_constant<size_t, 2> kHalf;
    constexpr std::integral_constant<size_t, 4> kWord;
    for (size_t block = 0; block < row_bytes; block += block_bytes_) {
      size_t packed = block;
      for (const size_t at : bytes_) visit(block + at, std::exchange(packed, packed + kByte), kByte);
      for (const size_t at : halves_) visit(block + at, std::exchange(packed, packed + kHalf), kHalf);
      for (const size_t at : words_) visit(block + at, std::exchange(packed, packed + kWord), kWord);
    }
  }

 private:
  void add_words_after_unit(DType type) {
    switch (type) {
      case DType::kIQ2_XS:
        add_words(66, 74);
        return add_words(2, 66);
      case DType::kIQ2_S:
        add_words(66, 82);
        return add_word_pairs(2, 34);
      case DType::kIQ3_XXS:
        return add_signs_and_entries(66);
      case DType::kIQ3_S:
        words_ = {106, 66, 70};
        return add_signs_and_entries(74);
      default:
        return add_words(2, block_bytes_);
    }
  }
  // IQ3: each group's word of signs, and then its two words of entries.
  void add_signs_and_entries(size_t signs) {
    for (size_t group = 0; group < 8; ++group)
      words_.insert(words_.end(), {signs + 4 * group, 2 + 8 * group, 6 + 8 * group});
  }
  void add_words(size_t first, size_t end) {
    for (size_t at = first; at < end; at += 4) words_.push_back(at);
  }
  // Eight words of codes, alternating with the words that hold their high bits or signs.
  void add_word_pairs(size_t low, size_t high) {
    for (size_t at = 0; at < kGroupValues; at += 4) words_.insert(words_.end(), {low + at, high + at});
  }

  size_t block_bytes_;
  std::vector<size_t> bytes_;
  std::vector<size_t> halves_;
  std::vector<size_t> words_;
};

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
    const BlockFields fields(shape.type);
    pool.for_each(spec().num_experts * num_panels, [&](int task) {
      const int expert = task / num_panels;
      const int first_row = task % num_panels * num_lanes_;
      const size_t num_rows = std::min(num_lanes_, shape.num_outputs - first_row);
      const std::byte* from = rows[part].data + expert * rows[part].expert_stride_bytes + first_row * row_bytes;
      std::byte* to = panel(expert, part, first_row);
      if (num_rows < num_lanes) std::memset(to, 0, row_bytes * num_lanes);
      fields.for_each(row_bytes, [=](size_t at, size_t packed, auto size) {
        for (size_t lane = 0; lane < num_rows; ++lane)
          std::memcpy(to + packed * num_lanes + lane * size, from + lane * row_bytes + at, size);
      });
    });
  }
}

void PackedMatrix::read_row(int row, std::span<float> values) const {
  if (row < 0 || row >= spec().num_outputs()) throw BackendError("the matrix has no row " + std::to_string(row));
  size_t part = 0;
  for (; row >= spec().parts[part].num_outputs; ++part) row -= spec().parts[part].num_outputs;
  const DType type = spec().parts[part].type;
  const BlockFields fields(type);
  const size_t lane = row % num_lanes_;
  constexpr size_t kChunkValues = 256;  // whole blocks of every type
  std::array<std::byte, kChunkValues * sizeof(float)> blocks{};
  const std::byte* from = panel(0, part, row);
  for (size_t first = 0; first < values.size(); first += kChunkValues) {
    const std::span<float> chunk = values.subspan(first, std::min(kChunkValues, values.size() - first));
    const size_t chunk_bytes = dtype_bytes(type, std::ssize(chunk));
    fields.for_each(chunk_bytes, [&](size_t at, size_t packed, auto size) {
      std::memcpy(&blocks[at], from + packed * num_lanes_ + lane * size, size);
    });
    dequantize(type, blocks.data(), chunk);
    from += chunk_bytes * num_lanes_;
  }
}

}  // namespace outrider::kernels::cpu
