// What every backend's KV cache has in common, whatever its layout.
//
// A block of a quantised cache is 32 values of one head, as in GGUF. With m the first of them that is largest in
// magnitude, its scale is |m| / 127 in Q8_0 and m / -8 in Q4_0, rounded to FP16; a code is the value times the scale's
// inverse, rounded to the nearest that there is.
#pragma once

#include <algorithm>
#include <string>

#include "kernels/backend.h"

namespace outrider::kernels {

inline constexpr int kCacheBlockValues = 32;
// Larger values are cut to this, so that no code times its scale is past FP16's range.
inline constexpr float kMaxQuantizedValue = 65000;

constexpr bool is_quantized_cache(DType type) { return type == DType::kQ8_0 || type == DType::kQ4_0; }

// Keys have a few channels far larger than the rest, which would leave the others of their block few codes. So before
// keys are quantised, they and the queries go through an orthonormal Hadamard transform, which changes no score. It
// mixes this many neighbouring values.
constexpr int num_mixed_values(const AttentionShape& shape) {
  if (!is_quantized_cache(shape.key_type)) return 1;
  return std::min(shape.head_size & -shape.head_size, 256);
}

// Throws BackendError.
inline void check_cache_types(const AttentionShape& shape) {
  for (const DType type : {shape.key_type, shape.value_type}) {
    if (type == DType::kF16 || type == DType::kBF16) continue;
    const std::string name(dtype_info(type).name);
    if (!is_quantized_cache(type)) throw BackendError("the KV cache cannot be of type " + name);
    if (shape.head_size % kCacheBlockValues != 0) {
      throw BackendError("a KV cache of type " + name + " needs heads of a multiple of 32 values, not " +
                         std::to_string(shape.head_size) + "; use -ctk f16 -ctv f16");
    }
  }
}

}  // namespace outrider::kernels
