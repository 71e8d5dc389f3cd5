// Attention a page at a time, with the queries that share a KV head taken together.
#include <array>
#include <cstring>

#include "kernels/cache_types.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/reference/attention_heads.h"
#include "kernels/ring.h"

namespace outrider::kernels::cpu {
namespace {

static_assert(kCacheBlockValues == kGroupValues && kCacheBlockValues == kStripColumns);

// For each KV head, a page holds the keys and then the values, as AttentionTile reads them.
struct PageLayout {
  explicit PageLayout(const AttentionShape& shape)
      : value_width(num_strips(shape.head_size) * kStripColumns),
        keys_bytes(kPageTokens * dtype_bytes(shape.key_type, shape.head_size)),
        kv_head_bytes(keys_bytes + kPageTokens * dtype_bytes(shape.value_type, value_width)),
        page_bytes(aligned_bytes(kv_head_bytes * shape.num_kv_heads)) {}

  int value_width;
  size_t keys_bytes;
  size_t kv_head_bytes;
  size_t page_bytes;
};

// One token's key or value of one head, rounded to the cache's type.
class EncodedHead {
 public:
  EncodedHead(DType type, std::span<const float> values) : type_(type), size_(std::ssize(values)) {
    reference::encode_cached(type, values, bytes_.data());
  }

  void store(std::byte* tile, ptrdiff_t token, bool is_key) const {
    if (!is_quantized_cache(type_)) {
      for (ptrdiff_t i = 0; i < size_; ++i) {
        const ptrdiff_t offset = is_key ? strip_offset(i, token, size_) : strip_offset(token, i, kPageTokens);
        std::memcpy(tile + 2 * offset, &bytes_[2 * i], 2);
      }
      return;
    }
    const ptrdiff_t code_bytes = dtype_info(type_).block_bytes - 2;
    for (ptrdiff_t block = 0; block < size_ / kCacheBlockValues; ++block, tile += cached_block_bytes(type_)) {
      const std::byte* source = &bytes_[block * (2 + code_bytes)];
      std::memcpy(tile + 2 * token, source, 2);
      for (ptrdiff_t i = 0; i < code_bytes; ++i) {
        tile[kCachedScalesBytes + (is_key ? i * kPageTokens + token : token * code_bytes + i)] = source[2 + i];
      }
    }
  }

 private:
  DType type_;
  ptrdiff_t size_;
  std::array<std::byte, size_t{2} * kMaxHeadSize> bytes_;
};

}  // namespace

size_t CpuBackend::kv_page_bytes(const AttentionShape& shape) const {
  check_attention_shape(shape);
  if (shape.head_size > kMaxHeadSize) {
    throw BackendError("the CPU runs attention heads of up to " + std::to_string(kMaxHeadSize) + " values");
  }
  return PageLayout(shape).page_bytes;
}

std::byte* CpuBackend::cache_page(const AttentionOp& op, int run, int index) const {
  const Run& rows = step().runs[run];
  if (op.shape.ring_window == 0) return pool_item<std::byte>(op.pages, step().pages[rows.first_page + index]);
  return pool_item<std::byte>(op.pages, rows.slot) + index % ring_pages(op.shape) * PageLayout(op.shape).page_bytes;
}

std::byte* CpuBackend::spilled_page(const AttentionOp& op, int run, int index) const {
  if (op.shape.ring_window == 0 || op.input.data == nullptr) return nullptr;
  const Spill spill(op.shape, step().runs[run]);
  if (index >= spill.end_page) return nullptr;
  return workspace_.spilled_pages + (spill_starts_[run] + index - spill.first_page) * PageLayout(op.shape).page_bytes;
}

void CpuBackend::spill_rings(const AttentionOp& op) {
  spill_starts_.assign(1, 0);
  for (int run = 0; run < std::ssize(step().runs); ++run) {
    const Spill spill(op.shape, step().runs[run]);
    spill_starts_.push_back(spill_starts_.back() + spill.end_page - spill.first_page);
    if (op.reads_only || spill.end_old_page == spill.first_page) continue;
    pool().for_each(spill.end_old_page - spill.first_page, [&](int i) {
      const int index = spill.first_page + i;
      std::memcpy(spilled_page(op, run, index), cache_page(op, run, index), PageLayout(op.shape).page_bytes);
    });
  }
}

void CpuBackend::cache_row(const AttentionOp& op, int row, const float* turns) const {
  const AttentionShape& shape = op.shape;
  const int run = row_runs_[row];
  const int index = row - run_starts_[run];
  const int position = step().runs[run].first_position + index;
  const bool is_overwritten = shape.ring_window > 0 && step().runs[run].num_rows - index > ring_tokens(shape);
  const std::array pages{is_overwritten ? nullptr : cache_page(op, run, position / kPageTokens),
                         spilled_page(op, run, position / kPageTokens)};
  const PageLayout layout(shape);
  std::array<float, kMaxHeadSize> buffer;
  const std::span prepared(buffer.data(), shape.head_size);
  for (int head = 0; head < shape.num_kv_heads; ++head) {
    reference::prepare_key(op, row, head, turns, prepared.data());
    const EncodedHead key(shape.key_type, prepared);
    reference::prepare_value(op, row, head, prepared.data());
    const EncodedHead value(shape.value_type, prepared);
    for (std::byte* page : pages) {
      if (page == nullptr) continue;
      std::byte* keys = page + head * layout.kv_head_bytes;
      key.store(keys, position % kPageTokens, /*is_key=*/true);
      value.store(keys + layout.keys_bytes, position % kPageTokens, /*is_key=*/false);
    }
  }
}

// Writes the row's keys and values to the cache, and leaves its finished queries where its output will go.
void CpuBackend::prepare_attention_row(const AttentionOp& op, int row) const {
  const AttentionShape& shape = op.shape;
  const int run = row_runs_[row];
  std::array<float, kMaxHeadSize> turns;
  reference::rope_turns(op.rope, step().runs[run].first_position + row - run_starts_[run], turns.data());
  for (int head = 0; op.input.data != nullptr && head < shape.num_heads; ++head) {
    float* query = row_at(row_at(floats(op.output), row, shape.output_width()), head, shape.head_size);
    reference::prepare_query(op, row, head, turns.data(), query);
  }
  if (!op.reads_only) cache_row(op, row, turns.data());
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
  std::fill_n(sums.begin(), tile.num_queries * layout.value_width, 0.0F);
  for (int query = 0; query < tile.num_queries; ++query) {
    const auto visible = reference::visible_positions(op, run, row_of(query) - run_starts_[tile.run]);
    starts[query] = visible.first;
    ends[query] = visible.end;
    largest[query] = op.sinks != nullptr ? op.sinks[head_of(query)] : -INFINITY;
    totals[query] = op.sinks != nullptr ? 1 : 0;
    std::transform(output_of(query), output_of(query) + size, row_at(queries.data(), query, layout.value_width),
                   [scale = op.score_scale](float value) { return value * scale; });
  }

  for (int page = starts[0] / kPageTokens; page * kPageTokens < ends[tile.num_queries - 1]; ++page) {
    const std::byte* spilled = spilled_page(op, tile.run, page);
    const std::byte* keys =
        (spilled != nullptr ? spilled : cache_page(op, tile.run, page)) + tile.kv_head * layout.kv_head_bytes;
    kernels_.attend({.key_type = shape.key_type,
                     .value_type = shape.value_type,
                     .keys = keys,
                     .values = keys + layout.keys_bytes,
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
      std::copy_n(reference::gate_of(op, row_of(query), head_of(query)), size, output);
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
  if (op.shape.ring_window > 0 && op.input.data != nullptr) spill_rings(op);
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
