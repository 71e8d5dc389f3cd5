#include "kernels/reference/dequantize.h"

#include <cmath>
#include <fstream>
#include <vector>

#include "tests/catch.h"

namespace outrider::kernels {
namespace {

// The sequence of make_vectors.py, after one byte that puts it at an odd address.
std::vector<std::byte> offset_random_bytes(size_t count) {
  std::vector<std::byte> bytes(count + 1);
  uint32_t state = 1;
  for (std::byte& byte : std::span(bytes).subspan(1)) {
    state = state * 1664525U + 1013904223U;
    byte = static_cast<std::byte>(state >> 24U);
  }
  return bytes;
}

uint32_t crc_without_nans(const std::vector<float>& values) {
  uint32_t crc = ~0U;
  for (const float value : values) {
    crc ^= std::isnan(value) ? 0 : std::bit_cast<uint32_t>(value);
    for (int bit = 0; bit < 32; ++bit) crc = crc >> 1U ^ (crc & 1U) * 0xEDB88320U;
  }
  return ~crc;
}

TEST_CASE("every type dequantises as the gguf package does, bit for bit") {
  std::ifstream vectors(OUTRIDER_SOURCE_DIR "/tests/kernels/dequantize_vectors.txt");
  uint32_t type_id = 0;
  size_t num_blocks = 0;
  uint32_t expected_crc = 0;
  size_t num_types = 0;
  for (; vectors >> type_id >> num_blocks >> expected_crc; ++num_types) {
    const DTypeInfo info = find_dtype(type_id).value();
    CAPTURE(info.name);
    std::vector<float> values(num_blocks * info.block_values);
    dequantize(info.type, &offset_random_bytes(num_blocks * info.block_bytes)[1], values);
    CHECK(crc_without_nans(values) == expected_crc);
  }
  CHECK(num_types == kDTypes.size());
}

TEST_CASE("FP16 has its landmarks") {
  CHECK(f16_to_float(0x3C00) == 1);
  CHECK(f16_to_float(0xFBFF) == -65504);
  CHECK(f16_to_float(0x0001) == 0x1p-24F);
  CHECK(f16_to_float(0x7C00) == INFINITY);
  CHECK(std::isnan(f16_to_float(0x7C01)));
  CHECK(float_to_f16(65519) == 0x7BFF);
  CHECK(float_to_f16(-65520) == 0xFC00);
  CHECK(std::isnan(f16_to_float(float_to_f16(NAN))));
  CHECK(std::isnan(bf16_to_float(float_to_bf16(std::bit_cast<float>(0xFFFFFFFFU)))));
}

TEST_CASE("narrowing takes the nearest value, and the even one on a tie") {
  const auto count_wrong = [](auto widen, auto narrow, uint16_t largest) {
    int num_wrong = 0;
    for (uint16_t bits = 0; bits < largest; ++bits) {
      const float middle = widen(bits) + (widen(bits + 1) - widen(bits)) / 2;
      num_wrong += narrow(-widen(bits)) != (bits | 0x8000) || narrow(std::nextafter(middle, 0.0F)) != bits ||
                   narrow(middle) != bits + bits % 2 || narrow(std::nextafter(middle, INFINITY)) != bits + 1;
    }
    return num_wrong;
  };
  CHECK(count_wrong(f16_to_float, float_to_f16, 0x7BFF) == 0);
  CHECK(count_wrong(bf16_to_float, float_to_bf16, 0x7F7F) == 0);
}

}  // namespace
}  // namespace outrider::kernels
