// What happens to one head of one row before attention, and which keys the row then sees.
#pragma once

#include <span>

#include "kernels/host/host_backend.h"

namespace outrider::kernels::reference {

// Writes the cosine and sine of each pair's angle, times the magnitude: [num_pairs][2].
void rope_turns(const Rope& rope, int position, float* turns);

// Each writes head_size finished values to `result`. `turns` is rope_turns' result.
void prepare_query(const AttentionOp& op, int row, int head, const float* turns, float* result);
void prepare_key(const AttentionOp& op, int row, int kv_head, const float* turns, float* result);
void prepare_value(const AttentionOp& op, int row, int kv_head, float* result);

// head_size values, if the shape is gated.
const float* gate_of(const AttentionOp& op, int row, int head);

// Rounds values to a cache's type, in GGUF's layout.
void encode_cached(DType type, std::span<const float> values, std::byte* blocks);

struct PositionRange {
  int first = 0;
  int end = 0;
};

// The keys that row `index` of the run sees.
PositionRange visible_positions(const AttentionOp& op, const Run& run, int index);

}  // namespace outrider::kernels::reference
