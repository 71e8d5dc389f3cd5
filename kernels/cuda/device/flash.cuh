// Flash attention over the pages of one item at a time.
#pragma once

#include "kernels/cuda/device/flash_softmax.cuh"
#include "kernels/cuda/device/flash_tiles.cuh"

namespace outrider::kernels::cuda {

// Each warpgroup holds 64 queries.
template <int kHead, bool kSplit>
class Flash {
 public:
  using Tiles = TileStream<kHead, kSplit>;
  static constexpr FlashGeometry kGeometry{kHead, kSplit, target()};
  static constexpr int kWarpgroups = kGeometry.num_warpgroups();
  static constexpr int kBlocksPerItem = kGeometry.blocks_per_item();
  static constexpr int kThreads = kGeometry.num_threads();
  // Narrow heads leave shared memory for two blocks on a multiprocessor, so their registers must too.
  static constexpr int kMinBlocks = target().is_hopper && kHead <= 128 ? 2 : 1;
  static constexpr int kColumns = kGeometry.tile_columns();
  static constexpr int kHeadTiles = kGeometry.head_tiles();
  static constexpr int kQueryTiles = kGeometry.query_tiles();
  static constexpr int kTileBytes = kGeometry.tile_bytes();

  __device__ __forceinline__ Flash(const AttentionParams& p, std::byte* shared) : p_(p), shared_(shared) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    let_next_kernel_start();
    Tiles tiles(p_, task_, shared_);
    AttentionItem& item = task_.item;
    const int item_tasks = p_.op.shape.num_kv_heads * kHeadTiles;
    const int num_tasks = item_tasks * (kSplit ? p_.counts->num_short_items : p_.counts->num_long_items);
    if (blockIdx.x == 0 && num_tasks == 0) wait_for_inputs(stamp);
    for (int task = blockIdx.x; task < num_tasks; task += gridDim.x) {
      item = (kSplit ? p_.lists.short_items : p_.lists.long_items)[task / item_tasks];
      task_.kv_head = task % item_tasks / kHeadTiles;
      task_.value_tile = task % kHeadTiles;
      if constexpr (kBlocksPerItem > 1) {
        item.first_query += blockIdx.y * kTileRows;
        item.end_query = min(item.end_query, item.first_query + kTileRows);
        if (item.first_query >= item.end_query) continue;
      }
      const int first_page = p_.first_key(position_of(item.first_query)) / kPageTokens;
      item.first_page = min(item.end_page, max(item.first_page, first_page));
      tiles.begin_task(task == blockIdx.x, stamp);
      if constexpr (kQueryTiles == kHeadTiles) load_queries(0);
      attend(tiles);
      tiles.end_task();
    }
  }

 private:
  using Softmax = RunningSoftmax<kColumns>;
  // Narrower heads overlap through a second block on the multiprocessor.
  static constexpr bool kOverlaps = target().is_hopper && !kSplit && kHead == 256;

  struct Queries {
    SharedOperand operand;  // the warpgroup's
    int positions[2];       // of the lane's two
    int first_common_key;   // all of the block's see those from here
    int last_common_key;
  };

  __device__ __forceinline__ int position_of(int query) const { return task_.item.first_position + query / p_.group; }
  __device__ __forceinline__ int head_of(int query) const { return task_.kv_head * p_.group + query % p_.group; }

  __device__ __forceinline__ void load_queries(int first_tile) const {
    constexpr int kRowVectors = kQueryTiles * kColumns / 8;
    const int vector = threadIdx.x % kRowVectors;
    for (int i = threadIdx.x / kRowVectors; i < kWarpgroups * kTileRows; i += kThreads / kRowVectors) {
      const int query = task_.item.first_query + i;
      if (query >= task_.item.end_query) break;  // the other rows hold anything, and their results are dropped
      const size_t head = (task_.item.first_row + query / p_.group) * p_.op.shape.num_heads + head_of(query);
      vector_copy(
          shared_address(shared_) + i / kTileRows * kQueryTiles * kTileBytes + tile_offset(i % kTileRows, vector),
          p_.scratch.queries + head * kHead + first_tile * kColumns + vector * 8);
    }
    wait_for_copies();
    fence_async_shared();
    __syncthreads();
  }

  __device__ __forceinline__ static void start_scoring(float (&scores)[32], SharedOperand queries, SharedOperand keys) {
    pin(scores);
    begin_products();
    multiply_tiles<kColumns>(scores, queries, keys);
    commit_products();
  }

  // The products of the queries with tile `part` of a page's keys.
  __device__ __forceinline__ void score(float (&scores)[32], SharedOperand queries, const Tiles& tiles, int tile,
                                        int part, int next_page) const {
    const SharedOperand keys = tiles.wait(tile + part, p_.op.shape.key_type, next_page);
    if constexpr (kQueryTiles < kHeadTiles) load_queries(part);
    start_scoring(scores, queries.advanced(part % kQueryTiles * kTileBytes), keys);
    wait_products<0>();
    pin(scores);
    tiles.release(tile + part, p_.op.shape.key_type, next_page);
  }

  __device__ __forceinline__ void hide_keys(float (&scores)[32], int page, const Queries& queries) const {
    if (page * kPageTokens >= queries.first_common_key && (page + 1) * kPageTokens - 1 <= queries.last_common_key)
      return;
    const int lane_key = page * kPageTokens + threadIdx.x % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int first = p_.first_key(queries.positions[h]) - lane_key;
      const int last = p_.last_key(task_.item, queries.positions[h]) - lane_key;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (key < first || key > last) scores[i / 2 * 4 + h * 2 + i % 2] = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void attend_in_order(const Tiles& tiles, const Queries& queries, Softmax& softmax) const {
    const AttentionItem& item = task_.item;
    for (int page = item.first_page, tile = 0; page < item.end_page; ++page, tile += Tiles::kPageTiles) {
      int next_pages[Tiles::kPageTiles];
#pragma unroll
      for (int part = 0; part < Tiles::kPageTiles; ++part) next_pages[part] = tiles.next_page(page, part);
      float scores[32] = {};
      score(scores, queries.operand, tiles, tile, 0, next_pages[0]);
      if constexpr (kHeadTiles == 2) {
        float others[32] = {};
        score(others, queries.operand, tiles, tile, 1, next_pages[1]);
#pragma unroll
        for (int i = 0; i < 32; ++i) scores[i] += others[i];
      }
      hide_keys(scores, page, queries);
      softmax.weigh(scores, p_.op.score_scale);
      softmax.take_weights(scores);
      softmax.start_adding(tiles.wait(tile + kHeadTiles, p_.op.shape.value_type, next_pages[kHeadTiles]));
      softmax.finish_adding();
      tiles.release(tile + kHeadTiles, p_.op.shape.value_type, next_pages[kHeadTiles]);
    }
  }

  // A page's softmax runs while the values of the page before are added. It needs both pages' tiles in their slots.
  __device__ __forceinline__ void attend_overlapped(const Tiles& tiles, const Queries& queries,
                                                    Softmax& softmax) const {
    const AttentionItem& item = task_.item;
    float scores[32] = {};
    int next_page = tiles.next_page(item.first_page, 0);
    start_scoring(scores, queries.operand, tiles.wait(0, DType::kF16, -1));
    wait_products<0>();
    pin(scores);
    tiles.release(0, DType::kF16, next_page);
    hide_keys(scores, item.first_page, queries);
    softmax.weigh(scores, p_.op.score_scale);
    softmax.take_weights(scores);
    SharedOperand values = tiles.wait(1, DType::kF16, -1);
    int tile = 2;
    for (int page = item.first_page + 1; page < item.end_page; ++page, tile += 2) {
      const int last_next_page = next_page;
      next_page = tiles.next_page(page, 0);
      const SharedOperand keys = tiles.wait(tile, DType::kF16, -1);
      start_scoring(scores, queries.operand, keys);
      softmax.start_adding(values);
      wait_products<1>();
      pin(scores);
      tiles.release(tile, DType::kF16, next_page);
      hide_keys(scores, page, queries);
      softmax.weigh(scores, p_.op.score_scale);
      pin(softmax.sums);
      values = tiles.wait(tile + 1, DType::kF16, -1);  // its loop also keeps the assembler from hoisting the next wait
      softmax.finish_adding();
      tiles.release(tile - 1, DType::kF16, last_next_page);
      softmax.take_weights(scores);
    }
    softmax.start_adding(values);
    softmax.finish_adding();
  }

  __device__ __forceinline__ void attend(const Tiles& tiles) const {
    const AttentionItem& item = task_.item;
    const AttentionShape& shape = p_.op.shape;
    const int first_query =
        item.first_query + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // the other is 8 further on
    const Queries queries{
        SharedOperand(shared_address(shared_) + threadIdx.x / kWarpgroupThreads * kQueryTiles * kTileBytes),
        {position_of(first_query), position_of(first_query + 8)},
        p_.first_key(position_of(item.end_query - 1)),
        p_.last_key(item, position_of(item.first_query))};
    Softmax softmax;
    if (!kSplit && p_.op.sinks != nullptr) {  // splits get theirs when they are merged
#pragma unroll
      for (int h = 0; h < 2; ++h) softmax.begin_with_sink(h, p_.op.sinks[head_of(first_query + 8 * h)]);
    }
    if (kOverlaps && !is_quantized_cache(shape.key_type) && !is_quantized_cache(shape.value_type)) {
      if constexpr (kOverlaps) attend_overlapped(tiles, queries, softmax);
    } else {
      attend_in_order(tiles, queries, softmax);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = lanes_sum<4>(softmax.sums[h]);
      if (first_query + 8 * h < item.end_query)
        write_query(first_query + 8 * h, h, softmax.outputs, softmax.highest[h], sum);
    }
  }

  __device__ __forceinline__ void write_query(int query, int h, const float (&outputs)[kColumns / 2], float highest,
                                              float sum) const {
    const AttentionShape& shape = p_.op.shape;
    const AttentionItem& item = task_.item;
    const int token = query / p_.group;
    const int head = head_of(query);
    const int first_column = task_.value_tile * kColumns + threadIdx.x % 4 * 2;
    if constexpr (kSplit) {
      const size_t partial = (item.first_partial + token * item.num_splits) * shape.num_heads + head;
      if (first_column == 0) p_.scratch.partial_sums[partial] = {highest, sum};
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        store(p_.scratch.partials + partial * kHead + j * 8 + first_column,
              float2{outputs[4 * j + 2 * h], outputs[4 * j + 2 * h + 1]});
      }
    } else {
      const __half* gate = p_.gate(item.first_row + token, head) + first_column;
      __half* output = p_.output(item.first_row + token, head) + first_column;
      const int num_columns = shape.head_size - task_.value_tile * kColumns;
      const float inverse = 1 / sum;
      uint32_t gates[kColumns / 8];  // all loaded before the first store, which might alias them
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        gates[j] = shape.gated && j * 8 < num_columns ? load<uint32_t>(gate + j * 8) : 0;
      }
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const float2 logits = unpack_halves(gates[j]);
        const float2 factors = shape.gated ? float2{sigmoid(logits.x), sigmoid(logits.y)} : float2{1, 1};
        if (j * 8 >= num_columns) continue;
        store(output + j * 8, pack_halves(outputs[4 * j + 2 * h] * inverse * factors.x,
                                          outputs[4 * j + 2 * h + 1] * inverse * factors.y));
      }
    }
  }

  const AttentionParams& p_;
  std::byte* shared_;
  FlashTask task_;
};

template <int kHead, bool kSplit>
__global__ void __launch_bounds__(Flash<kHead, kSplit>::kThreads, Flash<kHead, kSplit>::kMinBlocks)
    flash_kernel(const __grid_constant__ AttentionParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte flash_shared[];
  Flash<kHead, kSplit>(p, flash_shared).run(stamp);
}

}  // namespace outrider::kernels::cuda
