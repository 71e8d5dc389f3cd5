#include "kernels/reference/attention_heads.h"

#include <cstring>

#include "kernels/cache_types.h"
#include "kernels/reference/dequantize.h"
#include "kernels/reference/math.h"
#include "kernels/ring.h"

namespace outrider::kernels::reference {
namespace {

const float* query_of(const AttentionOp& op, int row, int head) {
  const AttentionShape& shape = op.shape;
  const bool is_alone = op.reads_only || op.keys_values.data != nullptr;
  return row_at(row_at(floats(op.input), row, is_alone ? shape.query_width() : shape.input_width()), head,
                shape.gated ? 2 * shape.head_size : shape.head_size);
}

// `head` counts through the keys and then the values.
const float* key_or_value_of(const AttentionOp& op, int row, int head) {
  const AttentionShape& shape = op.shape;
  const float* keys = op.keys_values.data == nullptr
                          ? query_of(op, row, shape.num_heads)
                          : row_at(floats(op.keys_values), row, shape.input_width() - shape.query_width());
  return row_at(keys, head, shape.head_size);
}

void rotate_pairs(float* head, const Rope& rope, const float* turns) {
  for (int pair = 0; pair < rope.num_pairs; ++pair) {
    const int first = rope.adjacent_pairs ? 2 * pair : pair;
    const int second = first + (rope.adjacent_pairs ? 1 : rope.num_pairs);
    const float cosine = *turns++;
    const float sine = *turns++;
    const float x = head[first];
    const float y = head[second];
    head[first] = x * cosine - y * sine;
    head[second] = x * sine + y * cosine;
  }
}

void mix_neighbours(float* head, int size, int num_mixed) {
  if (num_mixed == 1) return;
  for (int distance = 1; distance < num_mixed; distance *= 2) {
    for (int first = 0; first < size; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float difference = head[i] - head[i + distance];
        head[i] += head[i + distance];
        head[i + distance] = difference;
      }
    }
  }
  const float factor = 1 / std::sqrt(static_cast<float>(num_mixed));
  for (int i = 0; i < size; ++i) head[i] *= factor;
}

void prepare_scored(const AttentionOp& op, const float* raw, const float* norm, const float* turns, float* result) {
  const int size = op.shape.head_size;
  std::copy_n(raw, size, result);
  if (norm != nullptr) rms_norm(result, result, norm, size, op.epsilon);
  rotate_pairs(result, op.rope, turns);
  mix_neighbours(result, size, num_mixed_values(op.shape));
}

void encode_cache_block(DType type, const float* values, std::byte* block) {
  const bool is_q8 = type == DType::kQ8_0;
  float extreme = 0;
  for (int i = 0; i < kCacheBlockValues; ++i) extreme = std::abs(values[i]) > std::abs(extreme) ? values[i] : extreme;
  extreme = std::clamp(extreme, -kMaxQuantizedValue, kMaxQuantizedValue);
  const uint16_t scale_bits = float_to_f16(is_q8 ? std::abs(extreme) / 127 : extreme / -8);
  std::memcpy(block, &scale_bits, sizeof scale_bits);
  std::byte* codes = block + sizeof scale_bits;

  const float scale = f16_to_float(scale_bits);
  const float inverse = scale != 0 ? 1 / scale : 0;
  const auto code = [&](int i, float lowest, float highest) {
    // In this order a NaN becomes the lowest.
    return static_cast<int>(std::rint(std::min(highest, std::max(lowest, values[i] * inverse))));
  };
  if (is_q8) {
    for (int i = 0; i < kCacheBlockValues; ++i) codes[i] = static_cast<std::byte>(code(i, -127, 127));
  } else {
    for (int i = 0; i < kCacheBlockValues / 2; ++i) {
      codes[i] = static_cast<std::byte>(code(i, -8, 7) + 8 + 16 * (code(i + kCacheBlockValues / 2, -8, 7) + 8));
    }
  }
}

}  // namespace

void rope_turns(const Rope& rope, int position, float* turns) {
  for (int pair = 0; pair < rope.num_pairs; ++pair) {
    const float angle = static_cast<float>(position) * rope.frequencies[pair];
    *turns++ = rope.magnitude * std::cos(angle);
    *turns++ = rope.magnitude * std::sin(angle);
  }
}

void prepare_query(const AttentionOp& op, int row, int head, const float* turns, float* result) {
  prepare_scored(op, query_of(op, row, head), op.query_norm, turns, result);
}

void prepare_key(const AttentionOp& op, int row, int kv_head, const float* turns, float* result) {
  prepare_scored(op, key_or_value_of(op, row, kv_head), op.key_norm, turns, result);
}

void prepare_value(const AttentionOp& op, int row, int kv_head, float* result) {
  const int size = op.shape.head_size;
  const float* raw = key_or_value_of(op, row, op.shape.num_kv_heads + kv_head);
  const float factor = op.norms_values ? 1 / std::sqrt(dot(raw, raw, size) / static_cast<float>(size) + op.epsilon) : 1;
  for (int i = 0; i < size; ++i) result[i] = raw[i] * factor;
}

const float* gate_of(const AttentionOp& op, int row, int head) { return query_of(op, row, head) + op.shape.head_size; }

void encode_cached(DType type, std::span<const float> values, std::byte* blocks) {
  if (is_quantized_cache(type)) {
    const size_t block_bytes = dtype_bytes(type, kCacheBlockValues);
    for (size_t i = 0; i < values.size(); i += kCacheBlockValues, blocks += block_bytes) {
      encode_cache_block(type, &values[i], blocks);
    }
    return;
  }
  for (const float value : values) {
    const uint16_t bits = type == DType::kF16 ? float_to_f16(value) : float_to_bf16(value);
    std::memcpy(blocks, &bits, sizeof bits);
    blocks += sizeof bits;
  }
}

PositionRange visible_positions(const AttentionOp& op, const Run& run, int index) {
  const int position = run.first_position + index;
  const int first = std::max(window_start(op.window, position), window_start(op.shape.ring_window, position));
  if (op.sees_whole_run || op.shape.is_bidirectional) return {first, run.first_position + run.num_rows};
  return {first, op.sees_only_earlier ? std::max(position, 1) : position + 1};
}

}  // namespace outrider::kernels::reference
