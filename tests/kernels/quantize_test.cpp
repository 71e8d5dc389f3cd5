#include "kernels/tools/quantize.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/reference/dequantize.h"
#include "tests/catch.h"

namespace outrider::kernels {
namespace {

std::vector<std::byte> quantized_bytes(DType type, std::span<const float> values) {
  std::vector<std::byte> blocks(dtype_bytes(type, std::ssize(values)));
  quantize(type, values, blocks.data());
  return blocks;
}

std::vector<float> round_trip(DType type, const std::vector<float>& values) {
  std::vector<float> result(values.size());
  dequantize(type, quantized_bytes(type, values).data(), result);
  return result;
}

double relative_error(DType type, const std::vector<float>& values) {
  const std::vector<float> result = round_trip(type, values);
  double error = 0;
  double total = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(double{result[i]} - values[i], 2);
    total += std::pow(values[i], 2);
  }
  return std::sqrt(error / total);
}

std::vector<float> normal_values(size_t num_values, float deviation) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(num_values);
  for (float& value : values) value = normal(random);
  return values;
}

// The relative RMS error of llama-quantize's blocks, on normally distributed values.
const std::map<DType, double> kPeerErrors{
    {DType::kQ8_0, 0.005362}, {DType::kQ4_0, 0.08611}, {DType::kQ4_1, 0.07827}, {DType::kQ5_0, 0.04283},
    {DType::kQ5_1, 0.03793},  {DType::kQ2_K, 0.297},   {DType::kQ3_K, 0.1509},  {DType::kQ4_K, 0.07147},
    {DType::kQ5_K, 0.03619},  {DType::kQ6_K, 0.01778},
};

TEST_CASE("quantised weights are as close as llama-quantize's") {
  for (const auto& [type, peer_error] : kPeerErrors) {
    CAPTURE(dtype_info(type).name);
    for (const float deviation : {0.02F, 300.0F}) {
      CHECK(relative_error(type, normal_values(1 << 15, deviation)) < 1.01 * peer_error);
    }
  }
}

TEST_CASE("no type draws weights towards zero") {
  const std::vector<float> values = normal_values(1 << 15, 0.02F);
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  for (const DType type : kWritableTypes) {
    CAPTURE(dtype_info(type).name);
    const std::vector<float> result = round_trip(type, values);
    CHECK(std::abs(std::inner_product(values.begin(), values.end(), result.begin(), 0.0) / squares - 1) < 0.005);
  }
}

TEST_CASE("blocks of zeros, of one value, or with one outlier keep their values") {
  for (const DType type : kWritableTypes) {
    CAPTURE(dtype_info(type).name);
    for (const float value : {0.0F, 1e-42F, -1e-25F}) {
      const std::vector<float> result = round_trip(type, std::vector(256, value));
      CHECK(std::ranges::all_of(result, [](float stored) { return std::abs(stored) < 1e-7F; }));
    }
    for (const float value : {0.37F, -0.37F, 65504.0F, -65504.0F}) {
      CAPTURE(value);
      CHECK(relative_error(type, std::vector(256, value)) < 0.005);
      std::vector<float> outlier(256);
      outlier[77] = value;
      CHECK(relative_error(type, outlier) < 0.01);
    }
  }
}

TEST_CASE("a block's bytes do not depend on the blocks around it") {
  const std::vector<float> values = normal_values(768, 1);
  for (const DType type : kWritableTypes) {
    CAPTURE(dtype_info(type).name);
    const int block_values = dtype_info(type).block_values;
    const std::vector<std::byte> whole = quantized_bytes(type, values);
    const std::vector<std::byte> later = quantized_bytes(type, std::span(values).subspan(block_values));
    CHECK(std::ranges::equal(later, std::span(whole).subspan(dtype_bytes(type, block_values))));
  }
}

TEST_CASE("values that a type cannot hold are found") {
  for (const float value : {NAN, INFINITY, -INFINITY}) CHECK_FALSE(can_hold(DType::kF32, std::vector{1.0F, value}));
  CHECK_FALSE(can_hold(DType::kF16, std::vector{-70000.0F}));
  CHECK(can_hold(DType::kBF16, std::vector{-70000.0F}));
}

}  // namespace
}  // namespace outrider::kernels
