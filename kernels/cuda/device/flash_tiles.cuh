// Brings the flash kernel its key and value tiles, through a few slots of shared memory.
#pragma once

#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/flash_geometry.cuh"

namespace outrider::kernels::cuda {

// An item's queries for one KV head, and one tile's width of their outputs.
struct FlashTask {
  AttentionItem item;
  int kv_head;
  int value_tile;
};

// On Hopper the warp that is last to finish with a slot refills it, which leaves all registers to the computing warps;
// elsewhere all copy together. `tile` counts a task's tiles: for each page its keys' and then one of its values'.
template <int kHead, bool kSplit>
class TileStream {
 public:
  static constexpr FlashGeometry kGeometry{kHead, kSplit, target()};
  static constexpr bool kIsHopper = target().is_hopper;
  static constexpr int kThreads = kGeometry.num_threads();
  static constexpr int kColumns = kGeometry.tile_columns();
  static constexpr int kKeyTiles = kGeometry.head_tiles();
  static constexpr int kPageTiles = kKeyTiles + 1;
  static constexpr int kSlots = kGeometry.num_slots();
  static constexpr int kQueriesBytes = kGeometry.queries_bytes();
  static_assert(kGeometry.slots(DType::kQ8_0, DType::kF16).shared_bytes <= target().sure_shared_bytes());

  __device__ __forceinline__ TileStream(const AttentionParams& p, const FlashTask& task, std::byte* shared)
      : p_(p), task_(task), shared_(shared) {
    if (kIsHopper && threadIdx.x < kSlots) {
      barrier_init(barrier(threadIdx.x), 1);
      *num_releases(threadIdx.x) = 0;
      fence_async_shared();
    }
  }

  // The block's first task waits for the kernel's inputs here. Pages that this step does not write need not.
  __device__ __forceinline__ void begin_task(bool is_first, uint64_t* stamp) const {
    const int index = task_.item.first_page + threadIdx.x / kPageTiles;
    int page = kIsHopper && threadIdx.x < kSlots ? find_page(index) : -1;
    if (is_first) {
      if constexpr (kIsHopper && kSplit) {
        if (page >= 0 && index < task_.item.first_position / kPageTokens) {
          load_tile(threadIdx.x, page);
          page = -1;
        }
      }
      wait_for_inputs(stamp);
    }
    __syncthreads();
    if constexpr (kIsHopper) {
      if (page >= 0) load_tile(threadIdx.x, page);
    } else if constexpr (kSlots > 1) {
      copy_tile(0);
    }
  }

  __device__ __forceinline__ void end_task() {
    tiles_done_ += kPageTiles * (task_.item.end_page - task_.item.first_page);
  }

  // The page whose tile follows this one in its slot. `part` is the tile's place among those of page `index`.
  __device__ __forceinline__ int next_page(int index, int part) const {
    return kIsHopper ? find_page(index + (part + kSlots) / kPageTiles) : -1;
  }

  __device__ __forceinline__ SharedOperand wait(int tile, DType type, int next_page) const {
    uint32_t address = shared_address(shared_) + slot_offset(tile);
    if constexpr (kIsHopper) {
      barrier_wait(barrier(slot_of(tile)), (tiles_done_ + tile) / kSlots % 2);
      if (is_quantized_cache(type)) {
        address = shared_address(shared_) + kQueriesBytes;
        __syncthreads();  // all have left the tile that was expanded before
        expand_tile<kColumns, kThreads>(type, address, shared_ + slot_offset(tile));
        fence_async_shared();
        __syncthreads();
        if (threadIdx.x == 0 && next_page >= 0) load_tile(tile + kSlots, next_page);
        __syncwarp();
      }
    } else {
      wait_for_copies();
      __syncthreads();  // all have left the tile before, so its slot is free
      copy_tile(tile + kSlots - 1);
      if constexpr (kSlots == 1) {
        wait_for_copies();
        __syncthreads();
      }
    }
    return SharedOperand(address);
  }

  __device__ __forceinline__ void release(int tile, DType type, int next_page) const {
    [[maybe_unused]] constexpr uint32_t kLastWarp = kThreads / 32 - 1;
    if constexpr (kIsHopper) {
      if (threadIdx.x % 32 == 0 && next_page >= 0 && !is_quantized_cache(type) &&
          atomicInc(num_releases(slot_of(tile)), kLastWarp) == kLastWarp) {
        load_tile(tile + kSlots, next_page);
      }
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ uint32_t barrier(int slot) const {
    return shared_address(shared_) + p_.slots.barriers_offset + slot * 16;
  }
  __device__ __forceinline__ uint32_t* num_releases(int slot) const {
    return reinterpret_cast<uint32_t*>(shared_ + p_.slots.barriers_offset + slot * 16 + 8);
  }
  __device__ __forceinline__ int slot_of(int tile) const { return (tiles_done_ + tile) % kSlots; }
  __device__ __forceinline__ int slot_offset(int tile) const {
    return p_.slots.slots_offset + slot_of(tile) * p_.slots.slot_bytes;
  }
  __device__ __forceinline__ static bool is_value(uint32_t tile) { return tile % kPageTiles == kKeyTiles; }

  // -1 past the item's end. A ring's pages keep the sequence's numbers.
  __device__ __forceinline__ int find_page(int index) const {
    if (index >= task_.item.end_page) return -1;
    return p_.num_ring_pages > 0 ? index : p_.plan.pages[task_.item.page_table + index];
  }

  __device__ __forceinline__ const std::byte* source_of(uint32_t tile, int page) const {
    const AttentionItem& item = task_.item;
    const std::byte* data = p_.num_ring_pages == 0                    ? p_.pool_item(page)
                            : !kSplit && page < item.end_spilled_page ? p_.spilled_page(page + item.spill_offset)
                                                                      : p_.ring_page(item.page_table, page);
    const int column_tile = kKeyTiles == 1 ? 0 : is_value(tile) ? task_.value_tile : tile % kPageTiles;
    return data + p_.page.offset_of(task_.kv_head, is_value(tile), column_tile);
  }

  __device__ __forceinline__ void load_tile(int tile, int page) const {
    const int num_bytes = is_value(tile) ? p_.page.value_tile_bytes : p_.page.key_tile_bytes;
    barrier_expect(barrier(slot_of(tile)), num_bytes);
    bulk_copy(shared_address(shared_) + slot_offset(tile), source_of(tile, page), num_bytes, barrier(slot_of(tile)),
              cache_policy(/*read_once=*/kSplit && (kKeyTiles == 1 || is_value(tile))));
  }

  __device__ __forceinline__ void copy_tile(int tile) const {
    const int page = find_page(task_.item.first_page + tile / kPageTiles);
    if (page < 0) return;
    const DType type = is_value(tile) ? p_.op.shape.value_type : p_.op.shape.key_type;
    const uint32_t address = shared_address(shared_) + slot_offset(tile);
    if (is_quantized_cache(type)) {
      expand_tile<kColumns, kThreads>(type, address, source_of(tile, page));
    } else {
      copy_together<kThreads>(address, source_of(tile, page), kTileRows * kColumns * 2, threadIdx.x);
    }
  }

  const AttentionParams& p_;
  const FlashTask& task_;
  std::byte* shared_;
  uint32_t tiles_done_ = 0;
};

}  // namespace outrider::kernels::cuda
