// What the kernels of attention.cu are given.
#pragma once

#include "kernels/cuda/device/cache_tiles.cuh"
#include "kernels/cuda/step_plan.h"

namespace outrider::kernels::cuda {

// Below every score, yet finite, so that a row which sees no key in a split has zero weight rather than NaN.
constexpr float kNoScore = -1e30F;

struct AttentionScratch {
  __half* queries;       // [rows][heads][padded head]
  float* partials;       // [partial rows][heads][padded head], not yet divided by their sums
  float2* partial_sums;  // [partial rows][heads]: the highest score (base 2), and the sum of weights relative to it
};

// For each KV head, a page holds the tiles of its keys and then those of its values.
struct PageLayout {
  int padded_head;
  int tile_columns;
  int key_tile_bytes;
  int value_tile_bytes;
  int values_offset;
  int kv_head_bytes;
  int page_bytes;

  __device__ int offset_of(int kv_head, bool is_value, int tile) const {
    return kv_head * kv_head_bytes + (is_value ? values_offset + tile * value_tile_bytes : tile * key_tile_bytes);
  }
};

// Offsets into the flash kernel's shared memory.
struct SlotLayout {
  int slots_offset;
  int slot_bytes;
  int barriers_offset;
  int shared_bytes;
};

struct AttentionParams {
  AttentionOp op;  // its window and sees_whole_run also say what its shape does
  StepPlan plan;
  AttentionLists lists;
  const ItemCounts* counts;
  AttentionScratch scratch;
  std::byte* spilled_pages;
  int num_ring_pages;  // 0 without a ring
  int num_mixed_values;
  int group;  // query heads for each KV head
  float inverse_group;
  int pair_bits;       // enough for the number of a pair that turns
  int max_merge_bits;  // the same for the lanes that share the merging of a value
  PageLayout page;
  SlotLayout slots;

  // The first and the last that a query at this position sees.
  __device__ int first_key(int position) const { return op.window > 0 ? position - op.window + 1 : 0; }
  __device__ int last_key(const AttentionItem& item, int position) const {
    if (op.sees_whole_run) return item.first_position + item.num_rows - 1;
    return max(position - int{op.sees_only_earlier}, 0);
  }

  __host__ __device__ int first_prepared_head() const { return op.input.data == nullptr ? op.shape.num_heads : 0; }
  __host__ __device__ int end_prepared_head() const {
    return op.shape.num_heads + (op.reads_only ? 0 : 2 * op.shape.num_kv_heads);
  }

  // Heads count through queries, keys and values.
  __device__ const __half* input(int row, int head) const {
    const AttentionShape& shape = op.shape;
    const int cached_head = head - shape.num_heads;
    const bool is_split = op.keys_values.data != nullptr || op.reads_only;
    if (is_split && cached_head >= 0) {
      return static_cast<const __half*>(op.keys_values.data) +
             (static_cast<size_t>(row) * 2 * shape.num_kv_heads + cached_head) * shape.head_size;
    }
    const int offset = cached_head < 0 ? head * shape.head_size * (shape.gated ? 2 : 1)
                                       : shape.query_width() + cached_head * shape.head_size;
    return static_cast<const __half*>(op.input.data) +
           static_cast<size_t>(row) * (is_split ? shape.query_width() : shape.input_width()) + offset;
  }
  __device__ const __half* gate(int row, int head) const { return input(row, head) + op.shape.head_size; }
  __device__ __half* output(int row, int head) const {
    return static_cast<__half*>(op.output.data) +
           (static_cast<size_t>(row) * op.shape.num_heads + head) * op.shape.head_size;
  }
  __device__ std::byte* pool_item(int index) const { return op.pages.base + index * op.pages.stride_bytes; }
  __device__ std::byte* ring_page(int slot, int page_of_sequence) const {
    return pool_item(slot) + static_cast<size_t>(page_of_sequence % num_ring_pages) * page.page_bytes;
  }
  __device__ std::byte* spilled_page(int index) const {
    return spilled_pages + static_cast<size_t>(index) * page.page_bytes;
  }
};

}  // namespace outrider::kernels::cuda
