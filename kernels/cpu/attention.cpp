// Attention a page at a time, with the queries that share a KV head taken together.
#include <array>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/dequantize.h"

namespace outrider::kernels::cpu {
namespace {

// For each KV head, a page holds the keys and then the values, as AttentionTile reads them.
struct PageLayout {
  explicit PageLayout(const AttentionShape& shape)
      : value_width(num_strips(shape.head_size) * kStripColumns),
        keys_size(shape.head_size * kPageTokens),
        kv_head_size(keys_size + value_width * kPageTokens) {}

  int value_width;
  int keys_size;
  int kv_head_size;
};

}  // namespace

size_t CpuBackend::kv_page_bytes(const AttentionShape& shape) const {
  check_attention_shape(shape);
  if (shape.head_size > kMaxHeadSize) {
    throw BackendError("the CPU runs attention heads of up to " + std::to_string(kMaxHeadSize) + " values");
  }
  return aligned_bytes(sizeof(uint16_t) * PageLayout(shape).kv_head_size * shape.num_kv_heads);
}

// Writes the row's keys and values to the cache, and leaves its finished queries where its output will go.
void CpuBackend::prepare_attention_row(const AttentionOp& op, int row) const {
  const AttentionShape& shape = op.shape;
  const int size = shape.head_size;
  const Run& run = step().runs[row_runs_[row]];
  const int position = run.first_position + row - run_starts_[row_runs_[row]];
  std::array<float, kMaxHeadSize> turns;
  reference::rope_turns(op.rope, position, turns.data());

  for (int head = 0; op.input.data != nullptr && head < shape.num_heads; ++head) {
    float* query = row_at(row_at(floats(op.output), row, shape.output_width()), head, size);
    std::copy_n(row_at(query_row(op, row), head, shape.gated ? 2 * size : size), size, query);
    reference::norm_and_rotate(query, op.query_norm, op, turns.data());
  }

  const PageLayout layout(shape);
  auto* page = pool_item<uint16_t>(op.pages, step().pages[run.first_page + position / kPageTokens]);
  const int token = position % kPageTokens;
  std::array<float, kMaxHeadSize> key;
  for (int head = 0; head < shape.num_kv_heads; ++head) {
    std::copy_n(row_at(keys_values_row(op, row), head, size), size, key.begin());
    reference::norm_and_rotate(key.data(), op.key_norm, op, turns.data());
    uint16_t* keys = row_at(page, head, layout.kv_head_size);
    uint16_t* values = keys + layout.keys_size;
    const float* value = row_at(keys_values_row(op, row), shape.num_kv_heads + head, size);
    for (int i = 0; i < size; ++i) {
      keys[strip_offset(i, token, size)] = float_to_f16(key[i]);
      values[strip_offset(token, i, kPageTokens)] = float_to_f16(value[i]);
    }
  }
}

void CpuBackend::attend(const AttentionOp& op, const QueryTile& tile) const {
  const AttentionShape& shape = op.shape;
  const int size = shape.head_size;
  const int group_size = shape.num_heads / shape.num_kv_heads;
  const PageLayout layout(shape);
  const Run& run = step().runs[tile.run];
  const auto row_of = [&](int query) { return run_starts_[tile.run] + (tile.first_query + query) / group_size; };
  const auto head_of = [&](int query) { return tile.kv_head * group_size + (tile.first_query + query) % group_size; };
  const auto output_of = [&](int query) {
    return row_at(row_at(floats(op.output), row_of(query), shape.output_width()), head_of(query), size);
  };

  alignas(64) std::array<float, size_t{kTileRows} * kMaxHeadSize> queries;
  alignas(64) std::array<float, size_t{kTileRows} * kMaxHeadSize> sums;
  std::array<int, kTileRows> starts{};
  std::array<int, kTileRows> ends{};
  std::array<float, kTileRows> largest{};
  std::array<float, kTileRows> totals{};
  largest.fill(-INFINITY);
  std::fill_n(sums.begin(), tile.num_queries * layout.value_width, 0.0F);
  for (int query = 0; query < tile.num_queries; ++query) {
    const PositionRange visible = visible_positions(op, run, row_of(query) - run_starts_[tile.run]);
    starts[query] = visible.first;
    ends[query] = visible.end;
    std::transform(output_of(query), output_of(query) + size, row_at(queries.data(), query, layout.value_width),
                   [scale = op.score_scale](float value) { return value * scale; });
  }

  for (int page = starts[0] / kPageTokens; page * kPageTokens < ends[tile.num_queries - 1]; ++page) {
    const uint16_t* keys =
        row_at(pool_item<uint16_t>(op.pages, step().pages[run.first_page + page]), tile.kv_head, layout.kv_head_size);
    kernels_.attend({.keys = keys,
                     .values = keys + layout.keys_size,
                     .head_size = size,
                     .value_width = layout.value_width,
                     .num_queries = tile.num_queries,
                     .queries = queries.data(),
                     .starts = starts.data(),
                     .ends = ends.data(),
                     .first_position = page * kPageTokens,
                     .largest = largest.data(),
                     .totals = totals.data(),
                     .sums = sums.data()});
  }

  for (int query = 0; query < tile.num_queries; ++query) {
    float* output = output_of(query);
    if (shape.gated) {
      std::copy_n(row_at(query_row(op, row_of(query)), 2 * head_of(query) + 1, size), size, output);
      kernels_.apply_sigmoid(output, size);
    } else {
      std::fill_n(output, size, 1.0F);
    }
    const float* sum = row_at(sums.data(), query, layout.value_width);
    const float inverse_total = 1 / totals[query];
    for (int i = 0; i < size; ++i) output[i] *= sum[i] * inverse_total;
  }
}

void CpuBackend::attention(const AttentionOp& op) {
  for_ranges(step().num_rows(), 1, [&](int first, int end) {
    for (int row = first; row < end; ++row) prepare_attention_row(op, row);
  });
  if (op.input.data == nullptr) return;

  // Large tiles read the cache less often, but every thread should have one. Later queries see more, so they go first.
  const int group_size = op.shape.num_heads / op.shape.num_kv_heads;
  const int tile_queries = std::clamp(step().num_rows() * op.shape.num_heads / num_threads(), 1, kTileRows);
  query_tiles_.clear();
  for (int run = 0; run < std::ssize(step().runs); ++run) {
    for (int kv_head = 0; kv_head < op.shape.num_kv_heads; ++kv_head) {
      for (int end = step().runs[run].num_rows * group_size; end > 0; end -= tile_queries) {
        const int count = std::min(end, tile_queries);
        query_tiles_.push_back({run, kv_head, end - count, count});
      }
    }
  }
  pool().for_each(static_cast<int>(query_tiles_.size()), [&](int task) { attend(op, query_tiles_[task]); });
}

}  // namespace outrider::kernels::cpu
