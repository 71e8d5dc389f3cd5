#include "engine/formats/q5_0.h"

#include <array>
#include <cstring>

#include "engine/formats/input_file.h"

namespace outrider::engine {
namespace {

constexpr int kBlockValues = 32;

// Value i is scale * (q - 16). Bit i of `high_bits` is q's fifth bit; the others are the low nibble of byte i, or for
// the second half the high nibble of byte i - 16.
struct NarrowBlock {
  uint16_t scale;
  std::array<uint8_t, kBlockValues / 8> high_bits;
  std::array<uint8_t, kBlockValues / 2> nibbles;
};

struct WideBlock {
  uint16_t scale;
  std::array<int8_t, kBlockValues> values;
};

static_assert(sizeof(NarrowBlock) == 22 && sizeof(WideBlock) == dtype_bytes(DType::kQ8_0, kBlockValues));

}  // namespace

size_t q5_0_bytes(size_t widened_bytes) { return widened_bytes / sizeof(WideBlock) * sizeof(NarrowBlock); }

TensorData widen_q5_0(const TensorData& stored) {
  const size_t num_blocks = stored.bytes.size() / sizeof(NarrowBlock);
  const TensorBuffer buffer(num_blocks * sizeof(WideBlock));
  for (size_t block = 0; block < num_blocks; ++block) {
    NarrowBlock narrow;
    std::memcpy(&narrow, &stored.bytes[block * sizeof narrow], sizeof narrow);
    WideBlock wide{.scale = narrow.scale};
    for (int i = 0; i < kBlockValues; ++i) {
      const int low = (narrow.nibbles[i % 16] >> (i / 16 * 4)) & 15;
      const int high = (narrow.high_bits[i / 8] >> (i % 8)) & 1;
      wide.values[i] = static_cast<int8_t>(low + high * 16 - 16);
    }
    std::memcpy(buffer.start + block * sizeof wide, &wide, sizeof wide);
  }
  return buffer.data;
}

}  // namespace outrider::engine
