// The host memory that slots take, which the plan allows for.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace outrider::engine {

// State moves between a file and the pools this much at a time, with a step between one batch and the next.
inline constexpr size_t kSlotBatchBytes = size_t{8} << 20U;

// Past this many tokens in all, the slots that were used longest ago are emptied.
constexpr int64_t max_slot_tokens(int num_slots, int context_tokens) {
  return std::min(int64_t{num_slots} * context_tokens, (int64_t{1} << 21U) + context_tokens);
}

// The action in progress has its sequence a few times more: as bytes, as tokens, and as a request.
constexpr size_t slots_host_bytes(int num_slots, int context_tokens) {
  return kSlotBatchBytes + sizeof(int32_t) * (max_slot_tokens(num_slots, context_tokens) + int64_t{4} * context_tokens);
}

}  // namespace outrider::engine
