// Flash attention over the pages of one item at a time.
#pragma once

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

  __device__ __forceinline__ Flash(const AttentionParams& p, std::byte* shared)
      : p_(p), shared_(shared), group_(p.op.shape.num_heads / p.op.shape.num_kv_heads) {}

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
      const int first_page = first_key(position_of(item.first_query)) / kPageTokens;
      item.first_page = min(item.end_page, max(item.first_page, first_page));
      tiles.begin_task(task == blockIdx.x, stamp);
      if constexpr (kQueryTiles == kHeadTiles) load_queries(0);
      attend(tiles);
      tiles.end_task();
    }
  }

 private:
  __device__ __forceinline__ int position_of(int query) const { return task_.item.first_position + query / group_; }
  __device__ __forceinline__ int head_of(int query) const { return task_.kv_head * group_ + query % group_; }

  // The first and the last that a query at this position sees.
  __device__ __forceinline__ int first_key(int position) const {
    return p_.op.window > 0 ? position - p_.op.window + 1 : 0;
  }
  __device__ __forceinline__ int last_key(int position) const {
    if (p_.op.sees_whole_run) return task_.item.first_position + task_.item.num_rows - 1;
    return max(position - int{p_.op.sees_only_earlier}, 0);
  }

  __device__ __forceinline__ void load_queries(int first_tile) const {
    constexpr int kRowVectors = kQueryTiles * kColumns / 8;
    const int vector = threadIdx.x % kRowVectors;
    for (int i = threadIdx.x / kRowVectors; i < kWarpgroups * kTileRows; i += kThreads / kRowVectors) {
      const int query = task_.item.first_query + i;
      if (query >= task_.item.end_query) break;  // the other rows hold anything, and their results are dropped
      const size_t head = (task_.item.first_row + query / group_) * p_.op.shape.num_heads + head_of(query);
      vector_copy(
          shared_address(shared_) + i / kTileRows * kQueryTiles * kTileBytes + tile_offset(i % kTileRows, vector),
          p_.scratch.queries + head * kHead + first_tile * kColumns + vector * 8);
    }
    wait_for_copies();
    fence_async_shared();
    __syncthreads();
  }

  // The products of the queries with tile `part` of a page's keys.
  __device__ __forceinline__ void score(float (&scores)[32], SharedOperand queries, const Tiles& tiles, int tile,
                                        int part, int next_page) const {
    const SharedOperand keys = tiles.wait(tile + part, p_.op.shape.key_type, next_page);
    if constexpr (kQueryTiles < kHeadTiles) load_queries(part);
    pin(scores);
    begin_products();
    multiply_tiles<kColumns>(scores, queries.advanced(part % kQueryTiles * kTileBytes), keys);
    commit_products();
    wait_products<0>();
    pin(scores);
    tiles.release(tile + part, p_.op.shape.key_type, next_page);
  }

  // `positions` are those of the lane's two queries.
  __device__ __forceinline__ void hide_keys(float (&scores)[32], int page, const int (&positions)[2]) const {
    const int lane_key = page * kPageTokens + threadIdx.x % 4 * 2;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int first = first_key(positions[h]) - lane_key;
      const int last = last_key(positions[h]) - lane_key;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (key < first || key > last) scores[i / 2 * 4 + h * 2 + i % 2] = -INFINITY;
      }
    }
  }

  // Turns a page's scores into weights, and brings what came before to their scale.
  __device__ __forceinline__ void update_softmax(float (&scores)[32], float (&highest)[2], float (&sums)[2],
                                                 float (&outputs)[kColumns / 2]) const {
    const float scale = p_.op.score_scale * kLog2E;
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
      for (int i = 0; i < kColumns / 2; ++i) outputs[i] *= shrink[i / 2 % 2];
    }
  }

  __device__ __forceinline__ void attend(const Tiles& tiles) const {
    const AttentionItem& item = task_.item;
    const int lane = threadIdx.x % 32;
    const int first_query = item.first_query + threadIdx.x / 32 * 16 + lane / 4;  // the other is 8 further on
    const int positions[2] = {position_of(first_query), position_of(first_query + 8)};
    const int first_common_key = first_key(position_of(item.end_query - 1));
    const int last_common_key = last_key(position_of(item.first_query));
    const SharedOperand queries(shared_address(shared_) + threadIdx.x / kWarpgroupThreads * kQueryTiles * kTileBytes);

    float outputs[kColumns / 2] = {};
    float highest[2] = {kNoScore, kNoScore};
    float sums[2] = {};
    if (!kSplit && p_.op.sinks != nullptr) {  // splits get theirs when they are merged
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        highest[h] = fmaxf(p_.op.sinks[head_of(first_query + 8 * h)] * kLog2E, kNoScore);
        sums[h] = lane % 4 == 0 ? 1 : 0;
      }
    }
    for (int page = item.first_page, tile = 0; page < item.end_page; ++page, tile += Tiles::kPageTiles) {
      int next_pages[Tiles::kPageTiles];
#pragma unroll
      for (int part = 0; part < Tiles::kPageTiles; ++part) next_pages[part] = tiles.next_page(page, part);
      float scores[32] = {};
      score(scores, queries, tiles, tile, 0, next_pages[0]);
      if constexpr (kHeadTiles == 2) {
        float others[32] = {};
        score(others, queries, tiles, tile, 1, next_pages[1]);
#pragma unroll
        for (int i = 0; i < 32; ++i) scores[i] += others[i];
      }
      if (page * kPageTokens < first_common_key || (page + 1) * kPageTokens - 1 > last_common_key) {
        hide_keys(scores, page, positions);
      }
      update_softmax(scores, highest, sums, outputs);
      uint32_t weights[4][4];
      sums_to_operands(scores, weights);

      const SharedOperand values = tiles.wait(tile + kHeadTiles, p_.op.shape.value_type, next_pages[kHeadTiles]);
      pin(weights);
      pin(outputs);
      begin_products();
#pragma unroll
      for (int step = 0; step < 4; ++step) multiply<SumAlong::kColumns>(outputs, weights[step], values.rows(step));
      commit_products();
      wait_products<0>();
      pin(outputs);
      tiles.release(tile + kHeadTiles, p_.op.shape.value_type, next_pages[kHeadTiles]);
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float sum = lanes_sum<4>(sums[h]);
      if (first_query + 8 * h < item.end_query) write_query(first_query + 8 * h, h, outputs, highest[h], sum);
    }
  }

  __device__ __forceinline__ void write_query(int query, int h, const float (&outputs)[kColumns / 2], float highest,
                                              float sum) const {
    const AttentionShape& shape = p_.op.shape;
    const AttentionItem& item = task_.item;
    const int token = query / group_;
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
  int group_;
  FlashTask task_;
};

template <int kHead, bool kSplit>
__global__ void __launch_bounds__(Flash<kHead, kSplit>::kThreads, Flash<kHead, kSplit>::kMinBlocks)
    flash_kernel(const __grid_constant__ AttentionParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte flash_shared[];
  Flash<kHead, kSplit>(p, flash_shared).run(stamp);
}

}  // namespace outrider::kernels::cuda
