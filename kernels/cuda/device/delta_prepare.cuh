// The first kernel of delta_prefill.cu. Each chunk has a task for each key head, which makes Q and K, and P and T for
// the value heads that share it; and one for every two value heads, which makes V. A warpgroup does a task at a time.
#pragma once

#include "kernels/cuda/device/delta_convolution.cuh"
#include "kernels/cuda/device/delta_solve.cuh"

namespace outrider::kernels::cuda {

// On Hopper a block fills a multiprocessor, so that the launch decides how many are left for the scan.
__host__ __device__ constexpr int num_preparers(Target running) { return running.is_hopper ? 4 : 1; }

// Of one warpgroup. The gates of each value head that shares the key head follow it.
struct alignas(16) PrepareShared {
  union {
    KeyRecord tiles;
    SolveShared solve;
  };
  ConvolutionInputs convolutions[2];
  UnroundedHead first_token[2];  // the query and the key
  int next_tasks[2];             // used in turn
};

__host__ __device__ constexpr int preparer_shared_bytes(const DeltaNetShape& shape) {
  const int num_sharers = ceil_div(shape.num_value_heads, shape.num_key_heads);
  return round_up<int>(sizeof(PrepareShared) + num_sharers * sizeof(ChunkGates), 1024);
}

// One warp, two tokens a lane.
__device__ __forceinline__ void accumulate_decays(const DeltaHead& head, int first_token, int num_tokens,
                                                  ChunkGates& gates, ValueRecord& record) {
  const int lane = Member::anew().lane();
  const int row = lane * 2;
  const float2 weights = head.decay_weights();
  float2 first = head.gates(first_token + min(row, num_tokens - 1), weights);
  float2 second = head.gates(first_token + min(row + 1, num_tokens - 1), weights);
  if (row >= num_tokens) first = {};
  if (row + 1 >= num_tokens) second = {};
  float through = first.x + second.x;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += before;
  }
  const float before = __shfl_up_sync(kAllLanes, through, 1);
  const float2 sums = {((lane > 0 ? before : 0) + first.x) * kLog2E, through * kLog2E};
  const float total = __shfl_sync(kAllLanes, sums.y, 31);
  store(gates.log2_decays + row, sums);
  store(gates.betas + row, float2{first.y, second.y});
  store(record.decays_from_start + row, float2{fast_exp2(sums.x), fast_exp2(sums.y)});
  store(record.decays_to_end + row, float2{fast_exp2(total - sums.x), fast_exp2(total - sums.y)});
}

class PrepareTask {
 public:
  __device__ __forceinline__ PrepareTask(const DeltaPrefillParams& p, int task, PrepareShared& shared)
      : p_(p), shared_(shared), chunk_(task / p.tasks_per_chunk()) {
    const int num_key_heads = p.op.shape.num_key_heads;
    const int index = task - chunk_ * p.tasks_per_chunk();
    takes_keys_ = index < num_key_heads;
    first_head_ = takes_keys_ ? index : 2 * (index - num_key_heads);
  }

  __device__ __forceinline__ void run() const {
    const DeltaChunk chunk = p_.plan.chunks[chunk_];
    const RunPlan run = p_.plan.long_runs[chunk.long_run];
    const int num_tiles = takes_keys_ || serves(1) ? 2 : 1;
#pragma unroll 1
    for (int i = 0; i < num_tiles; ++i) {
      fetch_convolution(DeltaHead(p_.op, run, takes_keys_ ? first_head_ : served(i)), takes_keys_ ? i : 2,
                        chunk.first_token, tile_of(shared_.tiles, i), shared_.convolutions[i]);
    }
    const int num_tokens = min(kTileRows, run.num_rows - chunk.first_token);
    for (int i = Member::anew().warp(); takes_keys_ && serves(i); i += kWarpgroupThreads / 32) {
      accumulate_decays(DeltaHead(p_.op, run, served(i)), chunk.first_token, num_tokens, gates(i), record(i));
    }
    wait_for_copies();
    sync_warpgroup();
#pragma unroll 1
    for (int i = 0; i < num_tiles; ++i) {
      TileConvolution(Member::anew(), tile_of(shared_.tiles, i), shared_.convolutions[i])
          .run(takes_keys_, p_.op.epsilon, shared_.first_token[i], destination(i), !kSendsInBulk);
    }
    if (takes_keys_ || kSendsInBulk) {
      fence_async_shared();
      sync_warpgroup();
    }
    if constexpr (kSendsInBulk) send_tiles(num_tiles);
    if (takes_keys_) {
      solve();
    } else if constexpr (kSendsInBulk) {
      wait_for_store_reads();
    }
  }

  // Tells the scan, after a barrier. The last warp does, since it sent the tiles.
  __device__ __forceinline__ void publish() const {
    if (threadIdx.x % kWarpgroupThreads < kWarpgroupThreads - 32) return;
    wait_for_stores();
    __syncwarp();
    for (int i = threadIdx.x % 32; serves(i); i += 32) add_to_count(p_.num_finished_tasks(chunk_, served(i)));
  }

 private:
  static constexpr bool kSendsInBulk = target().is_hopper;

  __device__ __forceinline__ void send_tiles(int num_tiles) const {
    if (threadIdx.x % kWarpgroupThreads == kWarpgroupThreads - 1) {
      for (int i = 0; i < num_tiles; ++i) {
        bulk_store(destination(i), shared_address(tile_of(shared_.tiles, i)), kHeadTileBytes);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ static std::byte* tile_of(KeyRecord& record, int index) {
    return reinterpret_cast<std::byte*>(&record) + index * kHeadTileBytes;
  }

  // The value heads that the task works for.
  __device__ __forceinline__ int served(int i) const {
    return first_head_ + i * (takes_keys_ ? p_.op.shape.num_key_heads : 1);
  }
  __device__ __forceinline__ bool serves(int i) const {
    return served(i) < p_.op.shape.num_value_heads && (takes_keys_ || i < 2);
  }
  __device__ __forceinline__ ValueRecord& record(int i) const { return p_.value_record(chunk_, served(i)); }
  __device__ __forceinline__ std::byte* destination(int tile) const {
    return takes_keys_ ? tile_of(p_.key_record(chunk_, first_head_), tile) : record(tile).values;
  }
  __device__ __forceinline__ ChunkGates& gates(int i) const { return reinterpret_cast<ChunkGates*>(&shared_ + 1)[i]; }

  // A sequence's first output is q.k times v and nothing else. If q.k nearly cancels, the gated norm magnifies the
  // rounding of q and k to several percent, so this one product is made in FP32.
  __device__ __forceinline__ void refine_first_dot(float (&query_dots)[32]) const {
    static_assert(kDeltaHead / 4 == 32, "a quad for each lane");
    const Member me = Member::anew();
    const float4 q = shared_.first_token[0].quads[me.lane()];
    const float4 k = shared_.first_token[1].quads[me.lane()];
    const float dot = lanes_sum<32>(q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w);
    if (me.thread == 0) query_dots[0] = dot;
  }

  __device__ __forceinline__ void solve() const {
    const SharedOperand keys(shared_address(shared_.tiles.keys));
    float key_dots[32] = {};
    float query_dots[32] = {};
    pin(key_dots);
    pin(query_dots);
    begin_products();
    multiply_tiles<kDeltaHead>(key_dots, keys, keys);
    multiply_tiles<kDeltaHead>(query_dots, SharedOperand(shared_address(shared_.tiles.queries)), keys);
    commit_products();
    wait_products<0>();
    pin(key_dots);
    pin(query_dots);
    refine_first_dot(query_dots);
    uint32_t packed_query_dots[4][4];
    sums_to_operands(query_dots, packed_query_dots);
    if constexpr (kSendsInBulk) wait_for_store_reads();

#pragma unroll 1
    for (int i = 0; serves(i); ++i) {
      const Member me = Member::anew();
      pin(packed_query_dots);  // or they would be unpacked ahead of the loop
      sync_warpgroup();        // all have finished with what is now overwritten
      apply_gates(me, key_dots, packed_query_dots, gates(i), shared_.solve);
      write_staged(me, shared_.solve, record(i).scores);
      invert_diagonal(me, shared_.solve);
      fence_async_shared();
      sync_warpgroup();
      solve_blocks(Member::anew(), gates(i), shared_.solve);
      write_staged(me, shared_.solve, record(i).solver);
    }
  }

  const DeltaPrefillParams& p_;
  PrepareShared& shared_;
  int chunk_;
  int first_head_;
  bool takes_keys_;
};

// In the order that the scan needs them.
__device__ __forceinline__ void take_tasks(const DeltaPrefillParams& p, int first_task, PrepareShared& shared) {
  const int thread = threadIdx.x % kWarpgroupThreads;
  for (int index = first_task, turn = 0; index < p.num_tasks; turn ^= 1) {
    const int num_taken = thread == 0 ? atomicInc(p.num_taken_tasks(), p.num_tasks - 1) : 0;
    const PrepareTask task(p, index, shared);
    task.run();
    if (thread == 0) shared.next_tasks[turn] = num_preparers(target()) * gridDim.x + num_taken;
    sync_warpgroup();
    index = uniform(shared.next_tasks[turn]);
    task.publish();
    __syncwarp();
  }
}

// Except on Hopper, there is a block for each task.
static __global__ void __launch_bounds__(num_preparers(target()) * kWarpgroupThreads, 1)
    prepare_kernel(const __grid_constant__ DeltaPrefillParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte delta_shared[];
  const int preparer = uniform(threadIdx.x / kWarpgroupThreads);
  auto& shared = *reinterpret_cast<PrepareShared*>(delta_shared + preparer * preparer_shared_bytes(p.op.shape));
  wait_for_inputs(stamp);
  const EndStamp end_stamp(stamp);
  let_next_kernel_start();  // only now, since the scan takes its own start to mean that the inputs are there
  if constexpr (target().is_hopper) {
    take_tasks(p, preparer * gridDim.x + blockIdx.x, shared);
  } else {
    PrepareTask(p, blockIdx.x, shared).run();
  }
}

}  // namespace outrider::kernels::cuda
