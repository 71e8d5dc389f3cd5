// Q5_0 stands in for Q4_K in "Q4_K_M" files wherever rows are no multiple of 256 long, as in many small models. No
// backend reads it, but Q8_0 holds the same values exactly, so such tensors are widened as they are read.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/formats/model_file.h"

namespace outrider::engine {

inline constexpr uint32_t kQ5_0TypeId = 6;

// The stored size of a tensor that takes `widened_bytes` as Q8_0.
size_t q5_0_bytes(size_t widened_bytes);

TensorData widen_q5_0(const TensorData& stored);

}  // namespace outrider::engine
