// Chooses the scales and codes that stand for a run of weights. It knows nothing of how they are packed.
#pragma once

#include <array>
#include <cstdint>

namespace outrider::kernels {

inline constexpr int kRunValues = 256;
inline constexpr int kMaxRunGroups = 16;

using RunValues = std::array<float, kRunValues>;
using RunCodes = std::array<uint8_t, kRunValues>;  // counted from the grid's lowest

enum class Offsets : uint8_t { kNone, kNegative, kAny };

// A group's values stand as scale * code + offset. Codes start at 0 where there is an offset, and are signed otherwise.
struct Grid {
  int group_values = 0;  // 16 or 32
  int code_bits = 0;
  Offsets offsets = Offsets::kNone;
};

// Each group has its own FP16 scale and offset.
struct PlainRun {
  RunCodes codes{};
  std::array<uint16_t, kMaxRunGroups> scales{};
  std::array<uint16_t, kMaxRunGroups> offsets{};
};

// The K types: scale = scale_unit * scale_factor, and offset = -offset_unit * offset_factor. The units are FP16, and
// the factors are signed where there is no offset.
struct FactoredRun {
  RunCodes codes{};
  std::array<int, kMaxRunGroups> scale_factors{};
  std::array<int, kMaxRunGroups> offset_factors{};
  uint16_t scale_unit = 0;
  uint16_t offset_unit = 0;
};

// The values are finite, and within FP16's range.
PlainRun search_plain_run(const RunValues& values, const Grid& grid);
FactoredRun search_factored_run(const RunValues& values, const Grid& grid, int factor_bits);

}  // namespace outrider::kernels
