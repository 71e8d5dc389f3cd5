// Short runs on Hopper, over FP16 tiles: one kernel prepares the heads, caches the new ones and attends.
//
// A task is often one page, so what counts is how soon it ends. All of a block's warps share each page, and the
// products are transposed, with 16 keys or columns against 8 queries. No query's arithmetic depends on its place.
#pragma once

#include "kernels/cuda/device/attention_decode_fetcher.cuh"
#include "kernels/cuda/device/attention_heads.cuh"
#include "kernels/cuda/device/warp_products.cuh"

namespace outrider::kernels::cuda {

// A thread's share of the norms' weights and of the frequencies. They are asked for first, and needed last.
template <int kHead, int kQueries>
class DecodeConstants {
 public:
  DecodeConstants() = default;
  __device__ __forceinline__ explicit DecodeConstants(const AttentionParams& p) {
    const float* norm = threadIdx.x < kHead ? p.op.query_norm : p.op.key_norm;
    if (norm != nullptr && threadIdx.x % kHead < p.op.shape.head_size) weight_ = __ldg(norm + threadIdx.x % kHead);
    if (pair(p) < p.op.rope.num_pairs) frequency_ = __ldg(p.op.rope.frequencies + pair(p));
  }

  __device__ __forceinline__ void publish(const AttentionParams& p, const AttentionItem& item,
                                          DecodeShared<kHead, kQueries>& shared) const {
#pragma unroll 1
    for (int token = turner() >> p.pair_bits; token < item.num_rows; token += kDecodeThreads >> p.pair_bits) {
      shared.preparing.turns[token][pair(p)] = turn_of(p.op.rope, item.first_position + token, frequency_);
    }
    if (threadIdx.x < 2 * kHead) shared.norms[threadIdx.x / kHead][threadIdx.x % kHead] = weight_;
  }

 private:
  // The last warps have the fewest heads.
  __device__ __forceinline__ static int turner() { return kDecodeThreads - 1 - threadIdx.x; }
  __device__ __forceinline__ static int pair(const AttentionParams& p) { return turner() & ((1 << p.pair_bits) - 1); }

  float weight_ = 0;
  float frequency_ = 0;
};

// The computing warps, for one task.
template <int kHead, int kQueries>
class Decoder {
 public:
  using Shared = DecodeShared<kHead, kQueries>;

  __device__ __forceinline__ Decoder(const AttentionParams& p, Shared& shared, Ring& ring, const AttentionItem& item)
      : p_(p), shared_(shared), ring_(ring), item_(item) {}

  // The block's first task waits for the kernel's inputs.
  __device__ __forceinline__ void run(const DecodeConstants<kHead, kQueries>& constants, bool is_first,
                                      uint64_t* stamp) {
    if (!is_first) sync();
    const __half* input = plan_heads();
    if (is_first) wait_for_inputs(stamp);
    load_heads(input);
    constants.publish(p_, item_, shared_);
    wait_for_copies();
    sync();
    prepare_heads();
    const int first_page = first_page_seen(p_.op, item_);
#pragma unroll 1
    for (int page = first_page; page < item_.end_page; page += item_.page_step) attend(page, page == first_page);

    if (has_softmax()) write_sums();
    write_outputs();
  }

 private:
  static constexpr int kQueryLanes = kDecodeThreads / kShortAttentionRows;  // that share a query's softmax
  static constexpr int kLaneKeys = kPageTokens / kQueryLanes;
  // A warp sums 16 columns of the output, for every kOctetStep-th octet of queries.
  static constexpr int kColumnWarps = kHead / 16;
  static constexpr int kOctetStep = kDecodeWarps / kColumnWarps;
  static constexpr int kOctets = ceil_div(kQueries / 8, kOctetStep);
  static_assert(kLaneKeys == 8);

  __device__ __forceinline__ static void sync() { sync_first_threads<kDecodeThreads>(); }
  __device__ __forceinline__ static int own_query() { return threadIdx.x / kQueryLanes; }
  __device__ __forceinline__ bool has_softmax() const { return warp_ * (32 / kQueryLanes) < num_queries_; }
  __device__ __forceinline__ int first_query_of(int octet) const {
    return 8 * (warp_ / kColumnWarps + octet * kOctetStep);
  }

  // A warp prepares every 16th head. Its lane i plans the i-th of them, and returns where its input is.
  __device__ __forceinline__ const __half* plan_heads() const {
    const AttentionShape& shape = p_.op.shape;
    const int index = warp_ + lane_ * kDecodeWarps;
    const int query = item_.first_query + index;
    const int new_head = index - num_queries_;
    const int kv_head = blockIdx.x;
    const int token =
        new_head < 0 ? static_cast<int>((static_cast<float>(query) + 0.5F) * p_.inverse_group) : new_head / 2;
    const int head = new_head < 0 ? (kv_head - token) * p_.group + query
                                  : shape.num_heads + new_head % 2 * shape.num_kv_heads + kv_head;
    if (index < num_heads_) {
      shared_.plans[index] = {token, (item_.first_partial + token * item_.num_splits) * shape.num_heads + head};
    }
    return p_.input(item_.first_row + token, head);
  }

  __device__ __forceinline__ void load_heads(const __half* inputs) const {
#pragma unroll 1
    for (int index = warp_, i = 0; index < num_heads_; index += kDecodeWarps, ++i) {
      const auto* input =
          reinterpret_cast<const __half*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(inputs), i));
      vector_copy_if(lane_ * 8 < p_.op.shape.head_size, shared_address(shared_.heads[index] + lane_ * 8),
                     input + lane_ * 8, true);
    }
  }

  __device__ __forceinline__ void prepare_heads() const {
    const AttentionOp& op = p_.op;
#pragma unroll 1
    for (int index = warp_; index < num_heads_; index += kDecodeWarps) {
      const bool is_query = index < num_queries_;
      const bool is_value = !is_query && (index - num_queries_) % 2 == 1;
      const bool has_weight = !is_value && (is_query ? op.query_norm : op.key_norm) != nullptr;
      const float2* turns = shared_.preparing.turns[shared_.plans[index].token];
      WarpHead<1> head(shared_.heads[index], op, is_value ? op.norms_values : has_weight,
                       has_weight ? shared_.norms[is_query ? 0 : 1] : nullptr);
      if (!is_value) head.rotate(op.rope, turns, shared_.preparing.unturned[warp_]);
      if (!is_query) round_for_cache(is_value ? op.shape.value_type : op.shape.key_type, head.values[0]);
      if (lane_ * 8 < kHead) store(shared_.heads[index] + lane_ * 8, pack_vector(head.values[0]));
    }
  }

  // The warp puts its own new heads into the tile that has just landed. A run's last item sees all of the run's pages,
  // and writes the cache as well.
  __device__ __forceinline__ void insert_new_heads(int page, bool is_value) const {
    const int first = (warp_ - num_queries_) & (kDecodeWarps - 1);
    if ((first & 1) != int{is_value} || lane_ * 8 >= kHead) return;
#pragma unroll 1
    for (int new_head = first; new_head < 2 * item_.num_rows; new_head += kDecodeWarps) {
      const uint32_t token = item_.first_position + (new_head >> 1) - page * kPageTokens;
      if (token >= kPageTokens) continue;
      const auto vector = load<uint4>(shared_.heads[num_queries_ + new_head] + lane_ * 8);
      store(shared_.slots[ring_.index] + tile_offset(token, lane_), vector);
      if (item_.end_query == item_.num_rows * p_.group) {
        __stcg(reinterpret_cast<uint4*>(shared_.sources[ring_.index] + tile_offset(token, lane_)), vector);
      }
    }
  }

  __device__ __forceinline__ void attend(int page, bool is_first) {
    const bool is_new = !p_.op.reads_only && (page + 1) * kPageTokens > item_.first_position;
    ring_.wait_filled();
    if (is_new) insert_new_heads(page, false);
    if (is_new || is_first) sync();
    if (const int first_query = warp_ / 4 * 16; first_query + 8 < num_queries_) {
      score<2>(first_query);
    } else if (first_query < num_queries_) {
      score<1>(first_query);
    }
    ring_.release(lane_ == 0);
    sync();
    if (has_softmax()) weigh(page);
    ring_.wait_filled();
    if (is_new) insert_new_heads(page, true);
    sync();
    add_values();
    ring_.release(lane_ == 0 && is_number(outputs_[0][0]));
  }

  // The warp's 16 keys against kCount octets of queries. Even and odd steps have sums of their own, to run together.
  template <int kCount>
  __device__ __forceinline__ void score(int first_query) const {
    const int first_key = warp_ % 4 * 16;
    const uint32_t keys = shared_address(shared_.slots[ring_.index]);
    const uint32_t queries = shared_address(shared_.heads[first_query + lane_ % 8] + lane_ / 8 * 8);
    float sums[kCount][2][4] = {};
#pragma unroll
    for (int step = 0; step < kHead / 32; ++step) {
      uint32_t a[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = panel_offset(first_key + lane_ % 16, step % 2 * 4 + half * 2 + lane_ / 16);
        load_blocks(a[half], keys + offset + step / 2 * kTilePanelBytes);
      }
#pragma unroll
      for (int octet = 0; octet < kCount; ++octet) {
        uint32_t b[4];
        load_blocks(b, queries + octet * 8 * sizeof(shared_.heads[0]) + step * 64);
        warp_multiply(sums[octet][0], a[0], b[0], b[1]);
        warp_multiply(sums[octet][1], a[1], b[2], b[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount * 4; ++i) {
      shared_.attending.scores[first_query + i / 4 * 8 + lane_ % 4 * 2 + i % 2][first_key + i / 2 % 2 * 8 + lane_ / 4] =
          sums[i / 4][0][i % 4] + sums[i / 4][1][i % 4];
    }
  }

  // Turns the page's scores into weights, and says by how much what came before must shrink.
  __device__ __forceinline__ void weigh(int page) {
    const int query = own_query();
    const int first = lane_ % kQueryLanes * kLaneKeys;
    const int position = item_.first_position + shared_.plans[query].token;
    const int first_seen = p_.first_key(position) - page * kPageTokens - first;
    const int last_seen = p_.last_key(item_, position) - page * kPageTokens - first;
    const float scale = p_.op.score_scale * kLog2E;
    float scores[kLaneKeys];
    load_floats(&shared_.attending.scores[query][first], scores);
    float best = -INFINITY;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      if (i < first_seen || i > last_seen) scores[i] = -INFINITY;
      best = fmaxf(best, scores[i]);
    }
    best = fmaxf(highest_, lanes_max<kQueryLanes>(best) * scale);
    const float shrink = fast_exp2(highest_ - best);
    highest_ = best;
    sum_ *= shrink;
#pragma unroll
    for (float& score : scores) {
      score = fast_exp2(fmaf(score, scale, -best));
      sum_ += score;
    }
    store(&shared_.attending.weights[query][first], pack_vector(scores));
    if (first == 0) shared_.attending.shrinks[query] = shrink;
  }

  __device__ __forceinline__ void add_values() {
    const int vector = warp_ % kColumnWarps * 2 + lane_ / 8 % 2;
    const uint32_t values =
        shared_address(shared_.slots[ring_.index]) + tile_offset(lane_ / 16 * 8 + lane_ % 8, vector);
    uint32_t a[4][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) load_transposed(a[step], values + step * 16 * kPanelRowBytes);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int first_query = first_query_of(octet);
      if (first_query >= num_queries_) break;
      const auto shrinks = load<float2>(&shared_.attending.shrinks[first_query + lane_ % 4 * 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) outputs_[octet][i] *= i % 2 == 0 ? shrinks.x : shrinks.y;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t b[4];
        load_blocks(b, shared_address(&shared_.attending.weights[first_query + lane_ % 8][half * 32 + lane_ / 8 * 8]));
        warp_multiply(outputs_[octet], a[2 * half], b[0], b[1]);
        warp_multiply(outputs_[octet], a[2 * half + 1], b[2], b[3]);
      }
    }
  }

  __device__ __forceinline__ void write_sums() const {
    const float sum = lanes_sum<kQueryLanes>(sum_);
    if (own_query() >= num_queries_ || lane_ % kQueryLanes != 0) return;
    p_.scratch.partial_sums[shared_.plans[own_query()].partial] = {highest_, sum};
  }

  __device__ __forceinline__ void write_outputs() const {
    float* column = p_.scratch.partials + warp_ % kColumnWarps * 16 + lane_ / 4;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (first_query_of(octet) >= num_queries_) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int query = first_query_of(octet) + lane_ % 4 * 2 + i;
        if (query >= num_queries_) continue;
        float* output = column + static_cast<size_t>(shared_.plans[query].partial) * kHead;
        output[0] = outputs_[octet][i];
        output[8] = outputs_[octet][2 + i];
      }
    }
  }

  const AttentionParams& p_;
  Shared& shared_;
  Ring& ring_;
  const AttentionItem& item_;
  int num_queries_ = item_.end_query - item_.first_query;
  int num_heads_ = num_queries_ + (item_.has_new_rows && !p_.op.reads_only ? 2 * item_.num_rows : 0);
  int warp_ = uniform<int>(threadIdx.x / 32);
  int lane_ = threadIdx.x % 32;
  float highest_ = kNoScore;
  float sum_ = 0;
  float outputs_[kOctets][4] = {};
};

template <int kHead, int kQueries>
__global__ void __launch_bounds__(kDecodeThreads + 32, 1)
    decode_kernel(const __grid_constant__ AttentionParams p, uint64_t* stamp) {
#if OUTRIDER_HOPPER
  static_assert(sizeof(DecodeShared<kHead, kQueries>) <= target().sure_shared_bytes());
  extern __shared__ __align__(1024) std::byte decode_shared[];
  auto& shared = *reinterpret_cast<DecodeShared<kHead, kQueries>*>(decode_shared);
  let_next_kernel_start();
  DecodeConstants<kHead, kQueries> constants(p);
  const int num_items = p.counts->num_short_items;
  AttentionItem item = p.lists.short_items[blockIdx.y];  // the list has room for it, even if the step has fewer
  if (const int barrier = threadIdx.x - kDecodeThreads; barrier >= 0 && barrier < 2 * shared.kSlots) {
    barrier_init(shared_address(shared.barriers) + 8 * barrier, barrier % 2 == 0 ? 1 : kDecodeWarps);
  }
  __syncthreads();
  if (blockIdx.y >= num_items) {
    if (blockIdx.y == 0) wait_for_inputs(stamp);
    return;
  }
  const auto for_each_item = [&](auto work) {
    bool is_first = true;
#pragma unroll 1
    for (int index = blockIdx.y;; item = p.lists.short_items[index], is_first = false) {
      work(is_first);
      index += gridDim.y;
      if (index >= num_items) break;
    }
  };
  if (uniform(threadIdx.x / 32) == kDecodeWarps) {
    DecodeFetcher<kHead, kQueries> fetcher(p, shared);
    for_each_item([&](bool /*is_first*/) { fetcher.fetch(item); });
  } else {
    Ring ring = shared.ring();
    for_each_item([&](bool is_first) {
      if (!is_first) constants = DecodeConstants<kHead, kQueries>(p);  // which frees their registers meanwhile
      Decoder<kHead, kQueries>(p, shared, ring, item).run(constants, is_first, stamp);
      constants = {};
    });
  }
#endif
}

}  // namespace outrider::kernels::cuda
