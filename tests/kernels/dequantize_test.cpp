#include "kernels/reference/dequantize.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "tests/catch.h"

namespace outrider::kernels {
namespace {

std::vector<std::byte> from_hex(const std::string& text) {
  std::vector<std::byte> bytes;
  for (size_t i = 0; i < text.size(); i += 2)
    bytes.push_back(static_cast<std::byte>(std::stoi(text.substr(i, 2), nullptr, 16)));
  return bytes;
}

TEST_CASE("every type dequantises as the gguf package does") {
  std::ifstream vectors(OUTRIDER_SOURCE_DIR "/tests/kernels/dequantize_vectors.txt");
  uint32_t type_id = 0;
  std::string blocks_hex;
  std::string values_hex;
  size_t num_types = 0;
  for (; vectors >> type_id >> blocks_hex >> values_hex; ++num_types) {
    CAPTURE(type_id);
    const std::vector<std::byte> blocks = from_hex("00" + blocks_hex);  // to read from an odd address
    const std::vector<std::byte> value_bytes = from_hex(values_hex);
    std::vector<float> expected(value_bytes.size() / sizeof(float));
    std::memcpy(expected.data(), value_bytes.data(), value_bytes.size());
    std::vector<float> got(expected.size());
    dequantize(static_cast<DType>(type_id), &blocks[1], got);
    CHECK(got == expected);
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
