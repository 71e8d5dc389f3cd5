#include "kernels/selftest/data.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernels/reference/dequantize.h"

namespace outrider::kernels::selftest {
namespace {

template <typename Value>
void put(std::byte* at, Value value) {
  std::memcpy(at, &value, sizeof value);
}

// Any bytes are valid codes, so only the FP16 scales need choosing. The divisors are the spread of random codes.
void set_scales(DType type, float deviation, Random& random, std::byte* block) {
  const float scale = deviation * random.between(0.5F, 1.5F);
  const float sign = random.below(2) == 0 ? 1 : -1;
  switch (type) {
    case DType::kF32:
      return put(block, deviation * random.normal());
    case DType::kF16:
      return put(block, float_to_f16(deviation * random.normal()));
    case DType::kBF16:
      return put(block, float_to_bf16(deviation * random.normal()));
    case DType::kQ8_0:
      return put(block, float_to_f16(sign * scale / 74));
    case DType::kQ4_0:
      return put(block, float_to_f16(sign * scale / 4.64F));
    case DType::kQ4_K:
      put(block, float_to_f16(scale / 258));
      return put(block + 2, float_to_f16(7.5F * scale / 258));
    case DType::kQ5_K:
      put(block, float_to_f16(scale / 527));
      return put(block + 2, float_to_f16(15.5F * scale / 527));
    case DType::kQ6_K:
      return put(block + 208, float_to_f16(sign * scale / 1367));
    case DType::kQ4_1:
      put(block, float_to_f16(scale / 4.61F));
      return put(block + 2, float_to_f16(-random.between(7, 8) * scale / 4.61F));
    case DType::kQ5_0:
      return put(block, float_to_f16(sign * scale / 9.25F));
    case DType::kQ5_1:
      put(block, float_to_f16(scale / 9.23F));
      return put(block + 2, float_to_f16(-random.between(15, 16) * scale / 9.23F));
    case DType::kQ2_K:
      put(block + 80, float_to_f16(scale / 13.9F));
      return put(block + 82, float_to_f16(1.5F * scale / 13.9F));
    case DType::kQ3_K:
      return put(block + 108, float_to_f16(sign * scale / 43.3F));
    case DType::kMXFP4:
      return put(block, static_cast<uint8_t>(128 + std::lround(std::log2(scale / 5.85F))));
    case DType::kIQ4_NL:
      return put(block, float_to_f16(sign * scale / 67.4F));
    case DType::kIQ4_XS:
      return put(block, float_to_f16(sign * scale / 1246));
    case DType::kIQ3_XXS:
    case DType::kIQ3_S:
      return put(block, float_to_f16(sign * scale / 145));
    case DType::kIQ2_XXS:
    case DType::kIQ2_XS:
    case DType::kIQ2_S:
      return put(block, float_to_f16(sign * scale / 52));
  }
}

std::vector<std::byte> random_blocks(DType type, int num_values, float deviation, Random& random) {
  std::vector<std::byte> blocks(dtype_bytes(type, num_values));
  for (std::byte& byte : blocks) byte = static_cast<std::byte>(random.bits());
  const size_t block_bytes = dtype_info(type).block_bytes;
  for (size_t at = 0; at < blocks.size(); at += block_bytes) set_scales(type, deviation, random, &blocks[at]);
  return blocks;
}

}  // namespace

Table Table::pick(std::span<const int> rows) const {
  Table result(static_cast<int>(rows.size()), width);
  for (int i = 0; i < result.num_rows; ++i) std::ranges::copy(row(rows[i]), result.row(i).begin());
  return result;
}

Table Table::slice(int first_row, int count) const { return pick(counting(first_row, count)); }

Table Table::columns(int first_column, int count) const {
  Table result(num_rows, count);
  for (int i = 0; i < num_rows; ++i) std::ranges::copy(row(i).subspan(first_column, count), result.row(i).begin());
  return result;
}

void Table::append(const Table& other) {
  num_rows += other.num_rows;
  width = other.width;
  values.insert(values.end(), other.values.begin(), other.values.end());
}

std::vector<int> counting(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

float Random::normal() {
  const uint64_t word = bits();
  const uint64_t sum = (word & 0xFFFFU) + ((word >> 16U) & 0xFFFFU) + ((word >> 32U) & 0xFFFFU) + (word >> 48U);
  return (static_cast<float>(static_cast<int>(sum)) * 0x1p-16F - 2) * std::sqrt(3.0F);
}

std::vector<float> Random::normals(int count, float mean, float deviation) {
  std::vector<float> values(count);
  for (float& value : values) value = mean + deviation * normal();
  return values;
}

std::vector<int> Random::permutation(int count) {
  std::vector<int> order = counting(0, count);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

Table Random::activations(int num_rows, int width, const std::vector<float>& scales) {
  Table table(num_rows, width);
  for (int row = 0; row < num_rows; ++row) {
    const float scale = scales[row % scales.size()];
    for (float& value : table.row(row)) value = f16_to_float(float_to_f16(scale * normal()));
  }
  return table;
}

// Each row is cut from a pool of blocks at a random place, which makes a gigabyte of weights as quick as copying.
RandomMatrix::RandomMatrix(MatrixSpec spec, Random& random, ThreadPool& pool, float gain) : spec_(std::move(spec)) {
  constexpr int kRowsPerTask = 1024;
  for (const MatrixPart& part : spec_.parts) {
    const DTypeInfo info = dtype_info(part.type);
    const int num_starts = info.block_values == 1 ? 50'021 : 2'003;
    const std::vector<std::byte> blocks = random_blocks(part.type, num_starts * info.block_values + spec_.num_inputs,
                                                        gain / std::sqrt(static_cast<float>(spec_.num_inputs)), random);
    const size_t row_bytes = dtype_bytes(part.type, spec_.num_inputs);
    const size_t stride_bytes = row_bytes * (part.num_outputs + 1);  // experts need not lie end to end
    storage_.emplace_back(new std::byte[stride_bytes * spec_.num_experts + 1]);
    std::byte* data = storage_.back().get() + 1;
    rows_.push_back({data, stride_bytes});

    const int num_rows = (part.num_outputs + 1) * spec_.num_experts;
    const uint64_t seed = random.bits();
    pool.for_each((num_rows + kRowsPerTask - 1) / kRowsPerTask, [&](int task) {
      for (int row = task * kRowsPerTask; row < std::min((task + 1) * kRowsPerTask, num_rows); ++row) {
        std::memcpy(data + row * row_bytes, &blocks[mix_bits(seed + row) % num_starts * info.block_bytes], row_bytes);
      }
    });
  }
}

}  // namespace outrider::kernels::selftest
