// Flash attention over the pages of one item at a time.
#pragma once

#include "kernels/cuda/device/attention_params.cuh"
#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/device/warpgroup.cuh"

namespace outrider::kernels::cuda {

// Shared memory holds each warpgroup's queries, then a ring of key and value tiles, and on Hopper the ring's barriers.
struct FlashGeometry {
  int head_size;
  bool is_split;
  Target target;

  __host__ __device__ constexpr int tile_bytes() const { return kTileRows * head_size * 2; }
  __host__ __device__ constexpr int max_tiles() const { return target.sure_shared_bytes() / tile_bytes(); }
  __host__ __device__ constexpr int item_tiles() const {
    return (is_split ? kShortAttentionRows : kLongAttentionRows) / kTileRows;
  }
  __host__ __device__ constexpr int num_warpgroups() const {
    return max_tiles() >= item_tiles() + 2 ? item_tiles() : 1;
  }
  // Where an item's queries do not fit one block, several share them.
  __host__ __device__ constexpr int blocks_per_item() const { return item_tiles() / num_warpgroups(); }
  __host__ __device__ constexpr int num_threads() const { return num_warpgroups() * kWarpgroupThreads; }
  __host__ __device__ constexpr int num_slots() const {
    if (target.is_hopper) return is_split && head_size == 256 ? 2 : 4;
    return target.has_async_copies() ? 2 : 1;
  }
  __host__ __device__ constexpr int barriers_offset() const { return (num_warpgroups() + num_slots()) * tile_bytes(); }
  __host__ __device__ constexpr int shared_bytes() const {
    return barriers_offset() + (target.is_hopper ? num_slots() * 16 : 0);
  }
};

// Each warpgroup holds 64 queries. Key and value tiles pass in turn through a ring. On Hopper the warp that is last to
// finish with a slot refills it, which leaves all registers to the computing warps; elsewhere all copy together.
template <int kHead, bool kSplit>
class Flash {
 public:
  static constexpr FlashGeometry kGeometry{kHead, kSplit, target()};
  static constexpr bool kIsHopper = target().is_hopper;
  static constexpr int kWarpgroups = kGeometry.num_warpgroups();
  static constexpr int kBlocksPerItem = kGeometry.blocks_per_item();
  static constexpr int kThreads = kGeometry.num_threads();
  static constexpr int kTileBytes = kGeometry.tile_bytes();
  static constexpr int kSlots = kGeometry.num_slots();
  static constexpr int kBarriersOffset = kGeometry.barriers_offset();
  static_assert(kGeometry.shared_bytes() <= target().sure_shared_bytes());

  __device__ __forceinline__ Flash(const AttentionParams& p, std::byte* shared)
      : p_(p), shared_(shared), group_(p.op.shape.num_heads / p.op.shape.num_kv_heads) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    let_next_kernel_start();
    if (kIsHopper && threadIdx.x < kSlots) {
      barrier_init(barrier(threadIdx.x), 1);
      *num_releases(threadIdx.x) = 0;
      fence_async_shared();
    }
    const int num_kv_heads = p_.op.shape.num_kv_heads;
    const int num_tasks = num_kv_heads * (kSplit ? p_.plan.counts->num_short_items : p_.plan.counts->num_long_items);
    if (blockIdx.x == 0 && num_tasks == 0) wait_for_inputs(stamp);
    for (int task = blockIdx.x; task < num_tasks; task += gridDim.x) {
      item_ = (kSplit ? p_.plan.short_items : p_.plan.long_items)[task / num_kv_heads];
      kv_head_ = task % num_kv_heads;
      if constexpr (kBlocksPerItem > 1) {
        item_.first_query += blockIdx.y * kTileRows;
        item_.end_query = min(item_.end_query, item_.first_query + kTileRows);
        if (item_.first_query >= item_.end_query) continue;
      }
      if (p_.op.window > 0) {
        const int first_key = item_.first_position + item_.first_query / group_ - p_.op.window + 1;
        item_.first_page = min(item_.end_page, max(item_.first_page, first_key / kPageTokens));
      }
      const int first_page = threadIdx.x < kSlots ? page_of_tile(threadIdx.x) : -1;
      if (task == blockIdx.x) wait_for_inputs(stamp);
      __syncthreads();
      if constexpr (kIsHopper) {
        if (first_page >= 0) load_tile(threadIdx.x, first_page);
      } else if constexpr (kSlots > 1) {
        copy_tile(0);
      }
      load_queries();
      attend();
      tiles_done_ += 2 * (item_.end_page - item_.first_page);
    }
  }

 private:
  __device__ __forceinline__ uint32_t barrier(int slot) const {
    return shared_address(shared_) + kBarriersOffset + slot * 16;
  }
  __device__ __forceinline__ uint32_t* num_releases(int slot) const {
    return reinterpret_cast<uint32_t*>(shared_ + kBarriersOffset + slot * 16 + 8);
  }
  // `tile` counts an item's key and value tiles in turn.
  __device__ __forceinline__ int slot_of(int tile) const { return (tiles_done_ + tile) % kSlots; }
  __device__ __forceinline__ uint32_t tile_address(int tile) const {
    return shared_address(shared_) + (kWarpgroups + slot_of(tile)) * kTileBytes;
  }
  // -1 past the item's end.
  __device__ __forceinline__ int page_of_tile(int tile) const {
    const int index = item_.first_page + tile / 2;
    return index < item_.end_page ? p_.plan.pages[item_.page_table + index] : -1;
  }

  __device__ __forceinline__ void load_tile(int tile, int page) const {
    barrier_expect(barrier(slot_of(tile)), kTileBytes);
    bulk_copy(tile_address(tile), p_.cache_tile(page, kv_head_, tile % 2 == 1), kTileBytes, barrier(slot_of(tile)),
              cache_policy(/*read_once=*/kSplit));
  }

  __device__ __forceinline__ void copy_tile(int tile) const {
    const int page = page_of_tile(tile);
    if (page < 0) return;
    copy_together<kThreads>(tile_address(tile), p_.cache_tile(page, kv_head_, tile % 2 == 1), kTileBytes, threadIdx.x);
  }

  __device__ __forceinline__ SharedOperand wait_tile(int tile) const {
    if constexpr (kIsHopper) {
      barrier_wait(barrier(slot_of(tile)), (tiles_done_ + tile) / kSlots % 2);
    } else {
      wait_for_copies();
      __syncthreads();  // all have left the tile before, so its slot is free
      copy_tile(tile + kSlots - 1);
      if constexpr (kSlots == 1) __syncthreads();
    }
    return SharedOperand(tile_address(tile));
  }

  __device__ __forceinline__ void release_tile(int tile, int next_page) const {
    [[maybe_unused]] constexpr uint32_t kLastWarp = kThreads / 32 - 1;
    if constexpr (kIsHopper) {
      if (threadIdx.x % 32 == 0 && next_page >= 0 && atomicInc(num_releases(slot_of(tile)), kLastWarp) == kLastWarp) {
        load_tile(tile + kSlots, next_page);
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void load_queries() const {
    constexpr int kRowVectors = kHead / 8;
    const int vector = threadIdx.x % kRowVectors;
    for (int i = threadIdx.x / kRowVectors; i < kWarpgroups * kTileRows; i += kThreads / kRowVectors) {
      const int query = item_.first_query + i;
      if (query >= item_.end_query) break;  // the other rows hold anything, and their results are dropped
      const size_t head =
          (item_.first_row + query / group_) * p_.op.shape.num_heads + kv_head_ * group_ + query % group_;
      vector_copy(shared_address(shared_) + i / kTileRows * kTileBytes + tile_offset(i % kTileRows, vector),
                  p_.scratch.queries + head * kHead + vector * 8);
    }
    wait_for_copies();
    fence_async_shared();
    __syncthreads();
  }

  // `positions` are those of the lane's two queries.
  __device__ __forceinline__ void hide_keys(float (&scores)[32], int page, const int (&positions)[2]) const {
    const int lane_key = page * kPageTokens + threadIdx.x % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int first = (p_.op.window > 0 ? positions[h] - p_.op.window + 1 : 0) - lane_key;
      const int last = (p_.op.sees_whole_run ? item_.first_position + item_.num_rows - 1 : positions[h]) - lane_key;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (key < first || key > last) scores[i / 2 * 4 + h * 2 + i % 2] = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void attend() const {
    const int lane = threadIdx.x % 32;
    const int first_query = item_.first_query + threadIdx.x / 32 * 16 + lane / 4;  // the other is 8 further on
    const int positions[2] = {item_.first_position + first_query / group_,
                              item_.first_position + (first_query + 8) / group_};
    const int earliest_position = item_.first_position + item_.first_query / group_;
    const SharedOperand queries(shared_address(shared_) + threadIdx.x / kWarpgroupThreads * kTileBytes);
    const float scale = p_.op.score_scale * kLog2E;

    float outputs[kHead / 2] = {};
    float highest[2] = {kNoScore, kNoScore};
    float sums[2] = {};
    for (int page = item_.first_page, tile = 0; page < item_.end_page; ++page, tile += 2) {
      const int next_page = page_of_tile(tile + kSlots);
      float scores[32] = {};
      const SharedOperand keys = wait_tile(tile);
      pin(scores);
      begin_products();
      multiply_tiles<kHead>(scores, queries, keys);
      commit_products();
      wait_products<0>();
      pin(scores);
      release_tile(tile, next_page);

      if ((page + 1) * kPageTokens - 1 > earliest_position || p_.op.window > 0) hide_keys(scores, page, positions);
      float shrink[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        float best = -INFINITY;
#pragma unroll
        for (int i = 0; i < 16; ++i) best = fmaxf(best, scores[i / 2 * 4 + h * 2 + i % 2]);
        best = fmaxf(highest[h], lanes_max<4>(best) * scale);
        shrink[h] = fast_exp2(highest[h] - best);
        highest[h] = best;
        sums[h] *= shrink[h];
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        scores[i] = fast_exp2(fmaf(scores[i], scale, -highest[i / 2 % 2]));
        sums[i / 2 % 2] += scores[i];
      }
      if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
        for (int i = 0; i < kHead / 2; ++i) outputs[i] *= shrink[i / 2 % 2];
      }
      uint32_t weights[4][4];
      sums_to_operands(scores, weights);

      const SharedOperand values = wait_tile(tile + 1);
      pin(weights);
      pin(outputs);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) multiply<SumAlong::kColumns>(outputs, weights[step], values.rows(step));
      commit_products();
      wait_products<0>();
      pin(outputs);
      release_tile(tile + 1, next_page);
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = lanes_sum<4>(sums[h]);
      if (first_query + 8 * h < item_.end_query) write_query(first_query + 8 * h, h, outputs, highest[h], sum);
    }
  }

  __device__ __forceinline__ void write_query(int query, int h, const float (&outputs)[kHead / 2], float highest,
                                              float sum) const {
    const AttentionShape& shape = p_.op.shape;
    const int token = query / group_;
    const int head = kv_head_ * group_ + query % group_;
    const int first_column = threadIdx.x % 4 * 2;
    if constexpr (kSplit) {
      const size_t partial = (item_.first_partial + token * item_.num_splits) * shape.num_heads + head;
      if (first_column == 0) p_.scratch.partial_sums[partial] = {highest, sum};
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j) {
        store(p_.scratch.partials + partial * kHead + j * 8 + first_column,
              float2{outputs[4 * j + 2 * h], outputs[4 * j + 2 * h + 1]});
      }
    } else {
      const __half* gate = p_.gate(item_.first_row + token, head) + first_column;
      __half* output = p_.output(item_.first_row + token, head) + first_column;
      const float inverse = 1 / sum;
      uint32_t gates[kHead / 8];  // all loaded before the first store, which might alias them
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j) {
        gates[j] = shape.gated && j * 8 < shape.head_size ? load<uint32_t>(gate + j * 8) : 0;
      }
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j) {
        const float2 logits = unpack_halves(gates[j]);
        const float2 factors = shape.gated ? float2{sigmoid(logits.x), sigmoid(logits.y)} : float2{1, 1};
        if (j * 8 >= shape.head_size) continue;
        store(output + j * 8, pack_halves(outputs[4 * j + 2 * h] * inverse * factors.x,
                                          outputs[4 * j + 2 * h + 1] * inverse * factors.y));
      }
    }
  }

  const AttentionParams& p_;
  std::byte* shared_;
  int group_;
  AttentionItem item_;
  int kv_head_;
  uint32_t tiles_done_ = 0;
};

template <int kHead, bool kSplit>
__global__ void __launch_bounds__(Flash<kHead, kSplit>::kThreads)
    flash_kernel(const __grid_constant__ AttentionParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte flash_shared[];
  Flash<kHead, kSplit>(p, flash_shared).run(stamp);
}

}  // namespace outrider::kernels::cuda
