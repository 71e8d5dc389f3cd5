// Paged attention in three kernels: prepare queries and cache the new keys and values; flash attention; and for short
// runs, whose pages are split among blocks, merging the partial results.
//
// A page holds, for each KV head, a tile of keys and then a tile of values, already in the layout that the tensor cores
// read, so each is one bulk copy. Heads are padded with zeros to 64, 128 or 256 values.
#include <algorithm>
#include <string>

#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/device/warpgroup.cuh"
#include "kernels/cuda/launchers.h"

namespace outrider::kernels::cuda {
namespace {

static_assert(kPageTokens == kTileRows);

constexpr int kMaxHeadSize = 256;
constexpr int kWarps = 8;  // of the first and the last kernel
// Below every score, yet finite, so that a row which sees no key in a split has zero weight rather than NaN.
constexpr float kNoScore = -1e30F;

int padded_head_size(const AttentionShape& shape) {
  if (shape.head_size > kMaxHeadSize) {
    throw BackendError("CUDA runs attention heads of up to 256 values, not " + std::to_string(shape.head_size) +
                       "; use -ngl 0");
  }
  return shape.head_size <= 64 ? 64 : shape.head_size <= 128 ? 128 : 256;
}

struct Scratch {
  __half* queries;       // [rows][heads][padded head]
  float* partials;       // [partial rows][heads][padded head], not yet divided by their sums
  float2* partial_sums;  // [partial rows][heads]: the highest score (base 2), and the sum of weights relative to it
};

Scratch carve(const StepLimits& limits, const AttentionShape& shape, Carver& carver) {
  const size_t num_heads = shape.num_heads;
  const size_t row_values = num_heads * padded_head_size(shape);
  return {carver.take<__half>(limits.max_rows * row_values), carver.take<float>(max_partial_rows(limits) * row_values),
          carver.take<float2>(max_partial_rows(limits) * num_heads)};
}

struct Params {
  AttentionOp op;
  StepPlan plan;
  Scratch scratch;
  int padded_head;

  __host__ __device__ int first_prepared_head() const { return op.input.data == nullptr ? op.shape.num_heads : 0; }

  // Heads count through queries, keys and values.
  __device__ const __half* input(int row, int head) const {
    const AttentionShape& shape = op.shape;
    const int cached_head = head - shape.num_heads;
    const bool is_split = op.keys_values.data != nullptr;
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
  __device__ std::byte* cache_tile(int page, int kv_head, bool values) const {
    return op.pages.base + page * op.pages.stride_bytes + (2 * kv_head + values) * kTileRows * padded_head * 2;
  }
};

// A warp takes one head of one row at a time, 8 values a lane.
__global__ void __launch_bounds__(kWarps * 32) prepare_kernel(const Params p, uint64_t* stamp) {
  __shared__ float2 turns[kMaxHeadSize / 2];
  __shared__ __align__(16) float unturned[kWarps][kMaxHeadSize];
  let_next_kernel_start();
  const AttentionShape& shape = p.op.shape;
  const Rope& rope = p.op.rope;
  const int row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const bool is_live = row < p.plan.counts->num_rows;
  const RowPlan planned = is_live ? p.plan.rows[row] : RowPlan{};
  if (threadIdx.x < rope.num_pairs) {
    float sine;
    float cosine;
    sincosf(static_cast<float>(planned.position) * rope.frequencies[threadIdx.x], &sine, &cosine);
    turns[threadIdx.x] = {cosine * rope.magnitude, sine * rope.magnitude};
  }
  __syncthreads();
  wait_for_inputs(stamp);
  if (!is_live) return;

  for (int head = p.first_prepared_head() + blockIdx.y * kWarps + warp; head < shape.num_heads + 2 * shape.num_kv_heads;
       head += gridDim.y * kWarps) {
    const bool is_query = head < shape.num_heads;
    const bool is_value = head >= shape.num_heads + shape.num_kv_heads;
    const bool has_values = lane * 8 < shape.head_size;
    const float* norm = is_query ? p.op.query_norm : is_value ? nullptr : p.op.key_norm;
    float weights[8] = {};
    if (norm != nullptr && has_values) {
#pragma unroll
      for (int i = 0; i < 8; ++i) weights[i] = norm[lane * 8 + i];
    }
    float values[8];
    unpack_vector(has_values ? load<uint4>(p.input(row, head) + lane * 8) : uint4{}, values);

    if (norm != nullptr) {
      const float scale = rsqrtf(lanes_sum(sum_of_squares(values)) / shape.head_size + p.op.epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= scale * weights[i];
    }
    if (!is_value) {
      const bool turns_any = lane * 8 < 2 * rope.num_pairs;
      __syncwarp();
      if (turns_any) {
        store(&unturned[warp][lane * 8], float4{values[0], values[1], values[2], values[3]});
        store(&unturned[warp][lane * 8 + 4], float4{values[4], values[5], values[6], values[7]});
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = lane * 8 + i;
        if (at >= 2 * rope.num_pairs) continue;
        const bool is_second = rope.adjacent_pairs ? i % 2 == 1 : at >= rope.num_pairs;
        const int distance = rope.adjacent_pairs ? 1 : rope.num_pairs;
        const float2 turn = turns[rope.adjacent_pairs ? at / 2 : is_second ? at - distance : at];
        const float partner = is_second ? unturned[warp][at - distance] : -unturned[warp][at + distance];
        values[i] = values[i] * turn.x + partner * turn.y;
      }
    }
    if (lane * 8 >= p.padded_head) continue;
    if (is_query) {
      store(p.scratch.queries + (static_cast<size_t>(row) * shape.num_heads + head) * p.padded_head + lane * 8,
            pack_vector(values));
      continue;
    }
    // A page's stale rows are later multiplied by zero weights, so a NaN here would reach other sequences.
#pragma unroll
    for (float& value : values) value = isnan(value) ? 0 : value;
    std::byte* tile = p.cache_tile(planned.page, (head - shape.num_heads) % shape.num_kv_heads, is_value);
    store(tile + tile_offset(planned.position % kPageTokens, lane), pack_vector(values));
  }
}

// Each warpgroup holds 64 queries. Key and value tiles pass in turn through a ring, and the warp that is last to finish
// with a slot refills it, which leaves all registers to the computing warps.
template <int kHead, bool kSplit>
class Flash {
 public:
  static constexpr int kWarpgroups = (kSplit ? kShortAttentionRows : kLongAttentionRows) / kTileRows;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kTileBytes = kTileRows * kHead * 2;
  static constexpr int kSlots = kSplit && kHead == 256 ? 2 : 4;
  static constexpr int kBarriersOffset = (kWarpgroups + kSlots) * kTileBytes;
  static constexpr int kSharedBytes = kBarriersOffset + kSlots * 16;

  __device__ __forceinline__ Flash(const Params& p, std::byte* shared)
      : p_(p), shared_(shared), group_(p.op.shape.num_heads / p.op.shape.num_kv_heads) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    let_next_kernel_start();
    if (threadIdx.x < kSlots) {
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
      if (p_.op.window > 0) {
        const int first_key = item_.first_position + item_.first_query / group_ - p_.op.window + 1;
        item_.first_page = min(item_.end_page, max(item_.first_page, first_key / kPageTokens));
      }
      const int first_page = threadIdx.x < kSlots ? page_of_tile(threadIdx.x) : -1;
      if (task == blockIdx.x) wait_for_inputs(stamp);
      __syncthreads();
      if (first_page >= 0) load_tile(threadIdx.x, first_page);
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

  __device__ __forceinline__ SharedOperand wait_tile(int tile) const {
    barrier_wait(barrier(slot_of(tile)), (tiles_done_ + tile) / kSlots % 2);
    return SharedOperand(tile_address(tile));
  }

  __device__ __forceinline__ void release_tile(int tile, int next_page) const {
    constexpr uint32_t kLastWarp = kThreads / 32 - 1;
    if (threadIdx.x % 32 == 0 && next_page >= 0 && atomicInc(num_releases(slot_of(tile)), kLastWarp) == kLastWarp) {
      load_tile(tile + kSlots, next_page);
    }
    __syncwarp();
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

  const Params& p_;
  std::byte* shared_;
  int group_;
  AttentionItem item_;
  int kv_head_;
  uint32_t tiles_done_ = 0;
};

template <int kHead, bool kSplit>
__global__ void __launch_bounds__(Flash<kHead, kSplit>::kThreads)
    flash_kernel(const __grid_constant__ Params p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte flash_shared[];
  Flash<kHead, kSplit>(p, flash_shared).run(stamp);
}

// A block merges 64 values of one head of one row. Its 16 groups of 16 threads take the splits in turn.
__global__ void __launch_bounds__(kWarps * 32) merge_kernel(const Params p, uint64_t* stamp) {
  constexpr int kGroups = kWarps * 2;
  __shared__ __align__(16) float group_outputs[kGroups][kPanelColumns];
  __shared__ float2 group_sums[kGroups];
  let_next_kernel_start();
  const bool is_live = blockIdx.x < p.plan.counts->num_split_rows;
  const SplitRow split = is_live ? p.plan.split_rows[blockIdx.x] : SplitRow{};
  wait_for_inputs(stamp);
  if (!is_live) return;
  const int head = blockIdx.y / (p.padded_head / kPanelColumns);
  const int first_column = blockIdx.y % (p.padded_head / kPanelColumns) * kPanelColumns;
  const int group = threadIdx.x / 16;
  const int column = first_column + threadIdx.x;
  const bool writes = threadIdx.x < kPanelColumns && column < p.op.shape.head_size;
  const __half gate = writes && p.op.shape.gated ? p.gate(split.row, head)[column] : __half{};

  float4 output{};
  float highest = kNoScore;
  float sum = 0;
#pragma unroll 4
  for (int i = group; i < split.num_splits; i += kGroups) {
    const size_t partial = (split.first_partial + i) * p.op.shape.num_heads + head;
    const float2 stats = p.scratch.partial_sums[partial];
    const auto part = load<float4>(p.scratch.partials + partial * p.padded_head + first_column + threadIdx.x % 16 * 4);
    const float best = fmaxf(highest, stats.x);
    const float kept = fast_exp2(highest - best);
    const float added = fast_exp2(stats.x - best);
    output = {fmaf(part.x, added, output.x * kept), fmaf(part.y, added, output.y * kept),
              fmaf(part.z, added, output.z * kept), fmaf(part.w, added, output.w * kept)};
    sum = fmaf(stats.y, added, sum * kept);
    highest = best;
  }
  store(&group_outputs[group][threadIdx.x % 16 * 4], output);
  if (threadIdx.x % 16 == 0) group_sums[group] = {highest, sum};
  __syncthreads();
  if (!writes) return;

#pragma unroll
  for (const float2 stats : group_sums) highest = fmaxf(highest, stats.x);
  float value = 0;
  sum = 0;
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const float weight = fast_exp2(group_sums[i].x - highest);
    value = fmaf(group_outputs[i][threadIdx.x], weight, value);
    sum = fmaf(group_sums[i].y, weight, sum);
  }
  p.output(split.row, head)[column] = to_half(value / sum * (p.op.shape.gated ? sigmoid(__half2float(gate)) : 1));
}

template <int kHead>
void launch_flash(StepContext& step, const Params& params) {
  if (step.sizes.num_long_items > 0) {
    using Kernel = Flash<kHead, false>;
    const unsigned num_blocks = step.sizes.num_long_items * params.op.shape.num_kv_heads;
    step.queue->launch("attention prefill", flash_kernel<kHead, false>,
                       {num_blocks, Kernel::kThreads, Kernel::kSharedBytes}, params);
  }
  if (step.sizes.num_split_rows > 0) {
    using Kernel = Flash<kHead, true>;
    const unsigned num_blocks = 2 * step.queue->num_multiprocessors();
    step.queue->launch("attention decode", flash_kernel<kHead, true>,
                       {num_blocks, Kernel::kThreads, Kernel::kSharedBytes}, params);
    const dim3 blocks(step.sizes.num_split_rows, params.op.shape.num_heads * (kHead / kPanelColumns));
    step.queue->launch("attention merge", merge_kernel, {blocks, kWarps * 32}, params);
  }
}

}  // namespace

size_t attention_page_bytes(const AttentionShape& shape) {
  return sizeof(__half) * 2 * shape.num_kv_heads * kPageTokens * padded_head_size(shape);
}

size_t attention_scratch_bytes(const StepLimits& limits) {
  size_t num_bytes = 0;
  for (const std::optional<AttentionShape>& shape : {limits.attention, limits.draft_attention}) {
    Carver carver;
    if (shape) carve(limits, *shape, carver);
    num_bytes = std::max(num_bytes, carver.used_bytes());
  }
  return num_bytes;
}

void launch_attention(StepContext& step, const AttentionOp& op) {
  Carver carver(step.scratch);
  const Params params{op, step.plan, carve(step.limits, op.shape, carver), padded_head_size(op.shape)};
  // Many rows fill the card by themselves, and then one block a row computes each angle once.
  const bool has_many_rows = step.sizes.num_rows >= 4 * step.queue->num_multiprocessors();
  const int num_heads = op.shape.num_heads + 2 * op.shape.num_kv_heads - params.first_prepared_head();
  const dim3 blocks(step.sizes.num_rows, has_many_rows ? 1 : ceil_div(num_heads, kWarps));
  step.queue->launch("attention prepare", prepare_kernel, {blocks, kWarps * 32}, params);
  if (op.input.data == nullptr) return;
  (params.padded_head == 64    ? launch_flash<64>
   : params.padded_head == 128 ? launch_flash<128>
                               : launch_flash<256>)(step, params);
}

}  // namespace outrider::kernels::cuda
