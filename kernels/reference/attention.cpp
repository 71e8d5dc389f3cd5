#include <algorithm>

#include "kernels/reference/dequantize.h"
#include "kernels/reference/math.h"
#include "kernels/reference/reference_backend.h"

namespace outrider::kernels {

void reference::rope_turns(const Rope& rope, int position, float* turns) {
  for (int pair = 0; pair < rope.num_pairs; ++pair) {
    const float angle = static_cast<float>(position) * rope.frequencies[pair];
    *turns++ = rope.magnitude * std::cos(angle);
    *turns++ = rope.magnitude * std::sin(angle);
  }
}

void reference::norm_and_rotate(float* head, const float* norm, const AttentionOp& op, const float* turns) {
  if (norm != nullptr) rms_norm(head, head, norm, op.shape.head_size, op.epsilon);
  for (int pair = 0; pair < op.rope.num_pairs; ++pair) {
    const int first = op.rope.adjacent_pairs ? 2 * pair : pair;
    const int second = first + (op.rope.adjacent_pairs ? 1 : op.rope.num_pairs);
    const float cosine = *turns++;
    const float sine = *turns++;
    const float x = head[first];
    const float y = head[second];
    head[first] = x * cosine - y * sine;
    head[second] = x * sine + y * cosine;
  }
}

namespace {

// One run's view of the op. A page is [token][key or value][kv head][head_size].
class RunAttention {
 public:
  RunAttention(const AttentionOp& op, const Run& run, int first_row, const int32_t* pages)
      : op_(op),
        run_(run),
        first_row_(first_row),
        pages_(pages),
        kv_width_(op.shape.num_kv_heads * op.shape.head_size) {}

  void write_cache(int index) const {
    const float* keys = keys_values_row(op_, first_row_ + index);
    std::vector<float> entry(keys, keys + entry_width());
    const std::vector<float> turns = turns_at(index);
    for (int head = 0; head < op_.shape.num_kv_heads; ++head) {
      reference::norm_and_rotate(row_at(entry.data(), head, op_.shape.head_size), op_.key_norm, op_, turns.data());
    }
    std::ranges::transform(entry, cached(run_.first_position + index), float_to_f16);
  }

  // Widens the sequence's whole cache once, for all the heads and rows that attend() is called on.
  void read_cache(ThreadPool& pool) {
    const int num_tokens = run_.first_position + run_.num_rows;
    entries_.resize(static_cast<size_t>(num_tokens) * entry_width());
    pool.for_each(num_tokens, [&](int position) {
      std::transform(cached(position), cached(position) + entry_width(),
                     row_at(entries_.data(), position, entry_width()), f16_to_float);
    });
  }

  void attend(int index, int head) const {
    const AttentionShape& shape = op_.shape;
    const int size = shape.head_size;
    const float* raw_query = row_at(query_row(op_, first_row_ + index), head, shape.gated ? 2 * size : size);
    std::vector<float> query(raw_query, raw_query + size);
    reference::norm_and_rotate(query.data(), op_.query_norm, op_, turns_at(index).data());

    const auto [first, end] = visible_positions(op_, run_, index);
    const float* keys =
        row_at(row_at(entries_.data(), first, entry_width()), head / (shape.num_heads / shape.num_kv_heads), size);
    const float* values = keys + kv_width_;
    const int num_visible = end - first;
    std::vector<float> weights(num_visible);
    for (int token = 0; token < num_visible; ++token) {
      weights[token] = op_.score_scale * reference::dot(query.data(), row_at(keys, token, entry_width()), size);
    }
    reference::softmax(weights);

    float* output = row_at(row_at(floats(op_.output), first_row_ + index, shape.output_width()), head, size);
    std::fill_n(output, size, 0.0F);
    for (int token = 0; token < num_visible; ++token) {
      reference::add_scaled(output, weights[token], row_at(values, token, entry_width()), size);
    }
    if (!shape.gated) return;
    for (int i = 0; i < size; ++i) output[i] *= reference::sigmoid(raw_query[size + i]);
  }

 private:
  [[nodiscard]] int entry_width() const { return 2 * kv_width_; }
  [[nodiscard]] uint16_t* cached(int position) const {
    return row_at(pool_item<uint16_t>(op_.pages, pages_[position / kPageTokens]), position % kPageTokens,
                  entry_width());
  }
  [[nodiscard]] std::vector<float> turns_at(int index) const {
    std::vector<float> turns(op_.shape.head_size);
    reference::rope_turns(op_.rope, run_.first_position + index, turns.data());
    return turns;
  }

  const AttentionOp& op_;
  Run run_;
  int first_row_;
  const int32_t* pages_;
  int kv_width_;
  std::vector<float> entries_;
};

}  // namespace

size_t ReferenceBackend::kv_page_bytes(const AttentionShape& shape) const {
  check_attention_shape(shape);
  return aligned_bytes(sizeof(uint16_t) * 2 * kPageTokens * shape.num_kv_heads * shape.head_size);
}

void ReferenceBackend::attention(const AttentionOp& op) {
  const int num_heads = op.shape.num_heads;
  int first_row = 0;
  for (const Run& run : step().runs) {
    RunAttention sequence(op, run, first_row, &step().pages.at(run.first_page));
    first_row += run.num_rows;
    pool().for_each(run.num_rows, [&](int index) { sequence.write_cache(index); });
    if (op.input.data == nullptr || op.output.data == nullptr) continue;
    sequence.read_cache(pool());
    pool().for_each(run.num_rows * num_heads, [&](int task) { sequence.attend(task / num_heads, task % num_heads); });
  }
}

}  // namespace outrider::kernels
