#include <algorithm>

#include "kernels/reference/attention_heads.h"
#include "kernels/reference/dequantize.h"
#include "kernels/reference/math.h"
#include "kernels/reference/reference_backend.h"
#include "kernels/ring.h"

namespace outrider::kernels {
namespace {

size_t token_bytes(const AttentionShape& shape, DType type) {
  return dtype_bytes(type, int64_t{shape.num_kv_heads} * shape.head_size);
}

size_t entry_bytes(const AttentionShape& shape) {
  return token_bytes(shape, shape.key_type) + token_bytes(shape, shape.value_type);
}

// One run's view of the op. A page is an entry for each token, and an entry is [key or value][kv head][head_size].
// `entries` holds them in FP32, from the start of the first row's window to the end of the run.
class RunAttention {
 public:
  RunAttention(const AttentionOp& op, const Run& run, int first_row, const StepLayout& step,
               std::vector<float>& entries)
      : op_(op),
        run_(run),
        first_row_(first_row),
        step_(step),
        kv_width_(op.shape.num_kv_heads * op.shape.head_size),
        first_entry_(window_start(op.shape.ring_window, run.first_position)),
        entries_(entries) {}

  void make_entries() {
    entries_.resize(static_cast<size_t>(run_.first_position + run_.num_rows - first_entry_) * entry_width());
  }

  // Up to position `end`.
  void read_cache(ThreadPool& pool, int end) {
    pool.for_each(end - first_entry_, [&](int index) { widen(cached(first_entry_ + index), first_entry_ + index); });
  }

  void write_cache(int index) const {
    const AttentionShape& shape = op_.shape;
    std::vector<float> keys(kv_width_);
    std::vector<float> values(kv_width_);
    const std::vector<float> turns = turns_at(index);
    for (int head = 0; head < shape.num_kv_heads; ++head) {
      reference::prepare_key(op_, first_row_ + index, head, turns.data(), row_at(keys.data(), head, shape.head_size));
      reference::prepare_value(op_, first_row_ + index, head, row_at(values.data(), head, shape.head_size));
    }
    std::vector<std::byte> entry(entry_bytes(shape));
    reference::encode_cached(shape.key_type, keys, entry.data());
    reference::encode_cached(shape.value_type, values, &entry[token_bytes(shape, shape.key_type)]);

    const int position = run_.first_position + index;
    if (!entries_.empty()) widen(entry.data(), position);
    const bool is_overwritten = shape.ring_window > 0 && run_.num_rows - index > ring_tokens(shape);
    if (!is_overwritten) std::ranges::copy(entry, cached(position));
  }

  void attend(int index, int head) const {
    const AttentionShape& shape = op_.shape;
    const int size = shape.head_size;
    std::vector<float> query(size);
    reference::prepare_query(op_, first_row_ + index, head, turns_at(index).data(), query.data());

    const auto [first, end] = reference::visible_positions(op_, run_, index);
    const float* keys = row_at(entry_at(first), head / (shape.num_heads / shape.num_kv_heads), size);
    const float* values = keys + kv_width_;
    const int num_visible = end - first;
    std::vector<float> weights(num_visible);
    for (int token = 0; token < num_visible; ++token) {
      weights[token] = op_.score_scale * reference::dot(query.data(), row_at(keys, token, entry_width()), size);
    }
    if (op_.sinks != nullptr) weights.push_back(op_.sinks[head]);
    reference::softmax(weights);

    float* output = row_at(row_at(floats(op_.output), first_row_ + index, shape.output_width()), head, size);
    std::fill_n(output, size, 0.0F);
    for (int token = 0; token < num_visible; ++token) {
      reference::add_scaled(output, weights[token], row_at(values, token, entry_width()), size);
    }
    if (!shape.gated) return;
    const float* gate = reference::gate_of(op_, first_row_ + index, head);
    for (int i = 0; i < size; ++i) output[i] *= reference::sigmoid(gate[i]);
  }

 private:
  [[nodiscard]] int entry_width() const { return 2 * kv_width_; }
  [[nodiscard]] float* entry_at(int position) const {
    return row_at(entries_.data(), position - first_entry_, entry_width());
  }
  [[nodiscard]] std::byte* cached(int position) const {
    const AttentionShape& shape = op_.shape;
    if (shape.ring_window > 0) {
      return pool_item<std::byte>(op_.pages, run_.slot) + position % ring_tokens(shape) * entry_bytes(shape);
    }
    const int page = step_.pages.at(run_.first_page + position / kPageTokens);
    return pool_item<std::byte>(op_.pages, page) + position % kPageTokens * entry_bytes(shape);
  }
  void widen(const std::byte* entry, int position) const {
    const AttentionShape& shape = op_.shape;
    const std::span values(entry_at(position), entry_width());
    dequantize(shape.key_type, entry, values.first(kv_width_));
    dequantize(shape.value_type, entry + token_bytes(shape, shape.key_type), values.last(kv_width_));
  }
  [[nodiscard]] std::vector<float> turns_at(int index) const {
    std::vector<float> turns(op_.shape.head_size);
    reference::rope_turns(op_.rope, run_.first_position + index, turns.data());
    return turns;
  }

  const AttentionOp& op_;
  Run run_;
  int first_row_;
  const StepLayout& step_;
  int kv_width_;
  int first_entry_;  // its position
  std::vector<float>& entries_;
};

}  // namespace

size_t ReferenceBackend::kv_page_bytes(const AttentionShape& shape) const {
  check_attention_shape(shape);
  return aligned_bytes(kPageTokens * entry_bytes(shape));
}

void ReferenceBackend::attention(const AttentionOp& op) {
  const int num_heads = op.shape.num_heads;
  const bool attends = op.input.data != nullptr && op.output.data != nullptr;
  ring_entries_.resize(step().runs.size());
  int first_row = 0;
  for (size_t i = 0; i < step().runs.size(); ++i) {
    const Run& run = step().runs[i];
    const bool outlasts_ring = attends && op.shape.ring_window > 0 && run.num_rows > kInvariantRows;
    std::vector<float> own_entries;
    RunAttention sequence(op, run, first_row, step(), outlasts_ring ? ring_entries_[i] : own_entries);
    first_row += run.num_rows;
    if (attends) sequence.make_entries();
    if (attends && !(op.reads_only && outlasts_ring)) {
      sequence.read_cache(pool(), run.first_position + (op.reads_only ? run.num_rows : 0));
    }
    if (!op.reads_only) pool().for_each(run.num_rows, [&](int index) { sequence.write_cache(index); });
    if (!attends) continue;
    pool().for_each(run.num_rows * num_heads, [&](int task) { sequence.attend(task / num_heads, task % num_heads); });
  }
}

}  // namespace outrider::kernels
