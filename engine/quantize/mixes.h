// The kinds of file that can be made, and how many bits each gives to each part of a model. These are llama-quantize's
// choices, so that a name such as Q4_K_M means the same size and quality from either program.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "kernels/dtype.h"

namespace outrider::engine {

// The values of general.file_type.
enum class FileType : uint8_t {
  kF32 = 0,
  kF16 = 1,
  kQ4_0 = 2,
  kQ4_1 = 3,
  kQ8_0 = 7,
  kQ5_0 = 8,
  kQ5_1 = 9,
  kQ2_K = 10,
  kQ3_K_S = 11,
  kQ3_K_M = 12,
  kQ3_K_L = 13,
  kQ4_K_S = 14,
  kQ4_K_M = 15,
  kQ5_K_S = 16,
  kQ5_K_M = 17,
  kQ6_K = 18,
  kBF16 = 32
};

struct Mix {
  std::string_view name;
  FileType id = FileType::kF32;
  DType usual_type = DType::kF32;
};

std::span<const Mix> all_mixes();
// By its name in any letter case, its number, or a name such as Q4_K, which stands for Q4_K_M.
std::optional<Mix> find_mix(std::string_view name);
// Of those that can be written, in any letter case.
std::optional<DType> find_writable_type(std::string_view name);

enum class TensorRole : uint8_t { kHead, kValues, kKeys, kAttentionOutput, kDown, kOther };

struct TensorPlace {
  TensorRole role = TensorRole::kOther;
  int index = 0;  // among the value projections, or for a down projection its layer
  int count = 0;  // of those
};

struct MixFacts {
  int64_t num_heads_per_kv_head = 1;
  int64_t num_experts = 0;
  bool is_70b = false;  // a dense model of 80 layers whose heads share keys, so that its values are very few
};

// For a mix whose usual type is quantised.
DType mixed_type(const Mix& mix, const TensorPlace& place, const MixFacts& facts);
// `type`, or one with smaller blocks and no fewer bits if rows of this length are not whole blocks of it.
DType fitting_type(DType type, int64_t row_values);

}  // namespace outrider::engine
