#include "engine/quantize/mixes.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

#include "kernels/tools/quantize.h"

namespace outrider::engine {
namespace {

constexpr auto kMixes = std::to_array<Mix>({
    {"Q2_K", FileType::kQ2_K, DType::kQ2_K},
    {"Q3_K_S", FileType::kQ3_K_S, DType::kQ3_K},
    {"Q3_K_M", FileType::kQ3_K_M, DType::kQ3_K},
    {"Q3_K_L", FileType::kQ3_K_L, DType::kQ3_K},
    {"Q4_0", FileType::kQ4_0, DType::kQ4_0},
    {"Q4_1", FileType::kQ4_1, DType::kQ4_1},
    {"Q4_K_S", FileType::kQ4_K_S, DType::kQ4_K},
    {"Q4_K_M", FileType::kQ4_K_M, DType::kQ4_K},
    {"Q5_0", FileType::kQ5_0, DType::kQ5_0},
    {"Q5_1", FileType::kQ5_1, DType::kQ5_1},
    {"Q5_K_S", FileType::kQ5_K_S, DType::kQ5_K},
    {"Q5_K_M", FileType::kQ5_K_M, DType::kQ5_K},
    {"Q6_K", FileType::kQ6_K, DType::kQ6_K},
    {"Q8_0", FileType::kQ8_0, DType::kQ8_0},
    {"F16", FileType::kF16, DType::kF16},
    {"BF16", FileType::kBF16, DType::kBF16},
    {"F32", FileType::kF32, DType::kF32},
});

std::string upper_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  return result;
}

// The first eighth, the last eighth, and every third between.
bool is_favoured(const TensorPlace& place) {
  const int eighth = place.count / 8;
  return place.index < eighth || place.index >= 7 * place.count / 8 || (place.index - eighth) % 3 == 2;
}

DType values_type(const Mix& mix, const TensorPlace& place, const MixFacts& facts) {
  switch (mix.id) {
    case FileType::kQ2_K:
      return facts.num_heads_per_kv_head >= 4 ? DType::kQ4_K : DType::kQ3_K;
    case FileType::kQ3_K_M:
      return place.index < 2 ? DType::kQ5_K : DType::kQ4_K;
    case FileType::kQ3_K_L:
      return DType::kQ5_K;
    case FileType::kQ4_K_S:
      return place.index < 4 ? DType::kQ5_K : DType::kQ4_K;
    case FileType::kQ4_K_M:
    case FileType::kQ5_K_M:
      return is_favoured(place) ? DType::kQ6_K : mix.usual_type;
    default:
      return mix.usual_type;
  }
}

DType down_type(const Mix& mix, const TensorPlace& place) {
  switch (mix.id) {
    case FileType::kQ2_K:
      return DType::kQ3_K;
    case FileType::kQ3_K_M:
      return place.index < place.count / 16 ? DType::kQ5_K : DType::kQ4_K;
    case FileType::kQ3_K_L:
      return DType::kQ5_K;
    case FileType::kQ4_K_S:
      return place.index < place.count / 8 ? DType::kQ5_K : DType::kQ4_K;
    case FileType::kQ4_K_M:
    case FileType::kQ5_K_M:
      return is_favoured(place) ? DType::kQ6_K : mix.usual_type;
    default:
      return mix.usual_type;
  }
}

DType attention_output_type(const Mix& mix, bool has_few_experts) {
  if (has_few_experts) {
    const bool is_raised = mix.id >= FileType::kQ2_K && mix.id <= FileType::kQ4_K_M && mix.id != FileType::kQ3_K_L;
    return is_raised ? DType::kQ5_K : mix.usual_type;
  }
  if (mix.id == FileType::kQ2_K) return DType::kQ3_K;
  if (mix.id == FileType::kQ3_K_M) return DType::kQ4_K;
  return mix.id == FileType::kQ3_K_L ? DType::kQ5_K : mix.usual_type;
}

}  // namespace

std::span<const Mix> all_mixes() { return kMixes; }

std::optional<Mix> find_mix(std::string_view name) {
  const std::string wanted = upper_case(name);
  for (const Mix& mix : kMixes) {
    if (mix.name == wanted || mix.name == wanted + "_M" || std::to_string(static_cast<int>(mix.id)) == wanted)
      return mix;
  }
  return std::nullopt;
}

std::optional<DType> find_writable_type(std::string_view name) {
  for (const DType type : kernels::kWritableTypes) {
    if (dtype_info(type).name == upper_case(name)) return type;
  }
  return std::nullopt;
}

DType mixed_type(const Mix& mix, const TensorPlace& place, const MixFacts& facts) {
  const bool has_few_experts = facts.num_experts == 8;  // as in Mixtral, where attention is a sliver of the weights
  switch (place.role) {
    case TensorRole::kHead:
      return mix.usual_type == DType::kQ8_0 ? DType::kQ8_0 : DType::kQ6_K;
    case TensorRole::kValues: {
      if (has_few_experts) return DType::kQ8_0;
      const DType type = values_type(mix, place, facts);
      return facts.is_70b && (type == DType::kQ3_K || type == DType::kQ4_K) ? DType::kQ5_K : type;
    }
    case TensorRole::kKeys:
      return has_few_experts ? DType::kQ8_0 : mix.usual_type;
    case TensorRole::kAttentionOutput:
      return attention_output_type(mix, has_few_experts);
    case TensorRole::kDown:
      return down_type(mix, place);
    default:
      return mix.usual_type;
  }
}

DType fitting_type(DType type, int64_t row_values) {
  if (row_values % dtype_info(type).block_values == 0) return type;
  if (row_values % 32 != 0) return DType::kF16;
  if (type == DType::kQ6_K) return DType::kQ8_0;
  if (type == DType::kQ5_K) return DType::kQ5_1;
  return type == DType::kQ4_K ? DType::kQ5_0 : DType::kQ4_0;
}

}  // namespace outrider::engine
