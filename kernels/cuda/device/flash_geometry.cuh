// How a block of the flash kernel is laid out on each card.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

// Shared memory holds each warpgroup's queries and then the slots that key and value tiles pass through. On Hopper the
// slots have barriers, and hold tiles as the cache does; a quantised one is expanded into a tile before the slots.
//
// A head of 512 is two tiles wide. Registers hold the sums of only one, so each half of the values is a task of its
// own, which reads all the keys.
struct FlashGeometry {
  int head_size;
  bool is_split;
  Target target;

  __host__ __device__ constexpr int tile_columns() const {
    return head_size < kMaxTileColumns ? head_size : kMaxTileColumns;
  }
  __host__ __device__ constexpr int head_tiles() const { return head_size / tile_columns(); }
  __host__ __device__ constexpr int tile_bytes() const { return kTileRows * tile_columns() * 2; }
  __host__ __device__ constexpr int max_tiles() const { return target.sure_shared_bytes() / tile_bytes(); }
  // Of one warpgroup. Where not all fit, each is loaded again for every page.
  __host__ __device__ constexpr int query_tiles() const { return max_tiles() > head_tiles() ? head_tiles() : 1; }
  __host__ __device__ constexpr int item_warpgroups() const {
    return (is_split ? kShortAttentionRows : kLongAttentionRows) / kTileRows;
  }
  __host__ __device__ constexpr int num_warpgroups() const {
    return max_tiles() >= item_warpgroups() * head_tiles() + 2 ? item_warpgroups() : 1;
  }
  // Where an item's queries do not fit one block, several share them.
  __host__ __device__ constexpr int blocks_per_item() const { return item_warpgroups() / num_warpgroups(); }
  __host__ __device__ constexpr int num_threads() const { return num_warpgroups() * kWarpgroupThreads; }
  __host__ __device__ constexpr int queries_bytes() const { return num_warpgroups() * query_tiles() * tile_bytes(); }
  __host__ __device__ constexpr int num_slots() const {
    if (target.is_hopper) return head_size == (is_split ? 256 : 512) ? 2 : 4;
    return target.has_async_copies() && head_tiles() == 1 ? 2 : 1;
  }

  __host__ __device__ constexpr SlotLayout slots(DType key_type, DType value_type) const {
    const bool expands = target.is_hopper && (is_quantized_cache(key_type) || is_quantized_cache(value_type));
    const int slots_offset = queries_bytes() + (expands ? tile_bytes() : 0);
    const int key_bytes = cached_tile_bytes(key_type, tile_columns());
    const int value_bytes = cached_tile_bytes(value_type, tile_columns());
    const int slot_bytes = !expands ? tile_bytes() : key_bytes > value_bytes ? key_bytes : value_bytes;
    const int barriers_offset = slots_offset + num_slots() * slot_bytes;
    return {slots_offset, slot_bytes, barriers_offset, barriers_offset + (target.is_hopper ? num_slots() * 16 : 0)};
  }
};

}  // namespace outrider::kernels::cuda
