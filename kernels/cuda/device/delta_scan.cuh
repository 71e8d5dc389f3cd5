// The second kernel of delta_prefill.cu: a block for each run and value head, whose state two warpgroups hold.
//
// On Hopper it runs beside the first kernel, and follows that one's counters. The first kernel waits for nothing, and
// all its blocks have started by then, so this cannot hang. Two more warpgroups fetch chunks and finish outputs.
#pragma once

#include "kernels/cuda/device/copies.cuh"
#include "kernels/cuda/device/delta_chunk.cuh"

namespace outrider::kernels::cuda {

constexpr int kStages = 3;
// Other cards have room for one stage's tiles, 64 KiB, and read its decays from global memory.
constexpr int kValueTilesBytes = offsetof(ValueRecord, decays_from_start);

struct ScanShared {
  Stage stages[kStages];
  uint4 gates[GatedNorm::kBatches][GatedNorm::kBatchRows][kDeltaThreads];  // z, a chunk ahead
  uint64_t loaded[kStages];
  uint64_t scanned[kStages];
};

__host__ __device__ constexpr int scan_threads(Target running) {
  return running.is_hopper ? 2 * kDeltaThreads : kDeltaThreads;
}

inline int scan_shared_bytes(Target running) {
  return running.is_hopper ? sizeof(ScanShared) : sizeof(KeyRecord) + kValueTilesBytes;
}

// Shifts the run's last inputs into the convolution's history, now that the first kernel has read it.
__device__ __forceinline__ void store_history(const DeltaHead& head, int num_tokens, int thread) {
  if (thread >= kConvHistory * kHeadChannels / 8) return;
  const int index = thread / (kHeadChannels / 8);
  const int own = thread % (kHeadChannels / 8) * 8;
  store(head.history(index, own), load<uint4>(head.clamped_input(num_tokens - kConvHistory + index, own)));
}

#if OUTRIDER_HOPPER

// One warp.
class ChunkFetcher {
 public:
  __device__ __forceinline__ ChunkFetcher(const DeltaPrefillParams& p, const RunPlan& run, ScanShared& shared)
      : p_(p), shared_(shared), first_chunk_(run.first_chunk), num_chunks_(ceil_div(run.num_rows, kTileRows)) {}

  // All but V, whose place an earlier chunk's outputs may still have.
  __device__ __forceinline__ void begin(int chunk) {
    if (chunk >= num_chunks_) return;
    for (Patience patience; chunk >= num_prepared_; patience.spend()) count_prepared();
    if (threadIdx.x % 32 != 0) return;
    Stage& stage = shared_.stages[chunk % kStages];
    barrier_expect(barrier(chunk), sizeof(KeyRecord) + sizeof(ValueRecord));
    bulk_copy(shared_address(&stage.key), &p_.key_record(first_chunk_ + chunk, blockIdx.x), sizeof(KeyRecord),
              barrier(chunk), cache_policy(/*read_once=*/false));
    bulk_copy(shared_address(stage.value.solver), record(chunk).solver, sizeof(ValueRecord) - kHeadTileBytes,
              barrier(chunk), cache_policy(/*read_once=*/true));
  }

  __device__ __forceinline__ void finish(int chunk) const {
    if (chunk >= num_chunks_ || threadIdx.x % 32 != 0) return;
    bulk_copy(shared_address(shared_.stages[chunk % kStages].value.values), record(chunk).values, kHeadTileBytes,
              barrier(chunk), cache_policy(/*read_once=*/true));
  }

 private:
  __device__ __forceinline__ uint32_t barrier(int chunk) const {
    return shared_address(&shared_.loaded[chunk % kStages]);
  }
  __device__ __forceinline__ const ValueRecord& record(int chunk) const {
    return p_.value_record(first_chunk_ + chunk, blockIdx.x);
  }

  // Looks 32 chunks ahead, and clears the counters that it passes.
  __device__ __forceinline__ void count_prepared() {
    const int lane = threadIdx.x % 32;
    uint32_t* counter = p_.num_finished_tasks(first_chunk_ + num_prepared_ + lane, blockIdx.x);
    const uint32_t count = num_prepared_ + lane < num_chunks_ ? read_count(counter) : 0;
    const int num_new = __clz(__brev(__ballot_sync(kAllLanes, count != kTasksPerHead)));
    __syncwarp();
    asm volatile("fence.proxy.async.global;" ::: "memory");
    if (lane < num_new) *counter = 0;
    num_prepared_ += num_new;
  }

  const DeltaPrefillParams& p_;
  ScanShared& shared_;
  int first_chunk_;
  int num_chunks_;
  int num_prepared_ = 0;
};

// Brings z a chunk ahead of the norm. Loads straight into registers could not stay under way while earlier ones are
// used.
class GateFetcher {
 public:
  __device__ __forceinline__ GateFetcher(const GatedNorm& norm, ScanShared& shared) : norm_(norm), shared_(shared) {
#pragma unroll 1
    for (int batch = 0; batch < GatedNorm::kBatches; ++batch) fetch(batch, batch * GatedNorm::kBatchTokens);
  }
  __device__ __forceinline__ ~GateFetcher() { wait_for_copies(); }

  // For each batch in turn.
  __device__ __forceinline__ void take(int batch, int first_token, uint4 (&gates)[GatedNorm::kBatchRows]) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(GatedNorm::kBatches - 1) : "memory");
#pragma unroll
    for (int i = 0; i < GatedNorm::kBatchRows; ++i) gates[i] = slot(batch, i);
    fetch(batch, first_token + kTileRows);
  }

 private:
  __device__ __forceinline__ uint4& slot(int batch, int i) const {
    return shared_.gates[batch][i][threadIdx.x % kDeltaThreads];
  }

  __device__ __forceinline__ void fetch(int batch, int first_token) const {
#pragma unroll
    for (int i = 0; i < GatedNorm::kBatchRows; ++i) {
      vector_copy(shared_address(&slot(batch, i)), norm_.gate_source(first_token, i));
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  const GatedNorm& norm_;
  ScanShared& shared_;
};

__device__ __forceinline__ void serve_scan(const DeltaPrefillParams& p, const RunPlan& run, const DeltaHead& head,
                                           ScanShared& shared) {
  const bool fetches = uniform(threadIdx.x / 32) == kDeltaThreads / 32;
  const GatedNorm norm(p.op, head, run.num_rows);
  const GateFetcher gate_fetcher(norm, shared);
  ChunkFetcher fetcher(p, run, shared);
#pragma unroll 1
  for (int chunk = 0; fetches && chunk < kStages; ++chunk) {
    fetcher.begin(chunk);
    fetcher.finish(chunk);
    __syncwarp();
  }
#pragma unroll 1
  for (int chunk = 0; chunk * kTileRows < run.num_rows; ++chunk) {
    barrier_wait(shared_address(&shared.scanned[chunk % kStages]), chunk / kStages % 2);
    if (fetches) fetcher.begin(chunk + kStages);
    __syncwarp();
#pragma unroll 1
    for (int batch = 0; batch < GatedNorm::kBatches; ++batch) {
      const int first_token = chunk * kTileRows + batch * GatedNorm::kBatchTokens;
      uint4 gates[GatedNorm::kBatchRows];
      gate_fetcher.take(batch, first_token, gates);
      norm.apply(shared.stages[chunk % kStages].value.values, gates, first_token);
    }
    asm volatile("bar.sync 1, %0;" ::"n"(kDeltaThreads) : "memory");  // all have taken the outputs
    if (fetches) fetcher.finish(chunk + kStages);
    __syncwarp();
  }
}

__device__ __forceinline__ void scan_run(const DeltaPrefillParams& p, const RunPlan& run, const DeltaHead& head,
                                         ScanShared& shared, uint64_t* stamp) {
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.loaded[threadIdx.x]), 1);
    barrier_init(shared_address(&shared.scanned[threadIdx.x]), kDeltaThreads / 32);
    fence_async_shared();
  }
  __syncthreads();
  if (uniform(threadIdx.x / kDeltaThreads) != 0) {
    shrink_registers<40>();
    serve_scan(p, run, head, shared);
  } else {
    grow_registers<216>();
    DeltaMatrix matrix;
    head.load_matrix(matrix, threadIdx.x);
    barrier_wait(shared_address(&shared.loaded[0]), 0);
    stamp_start(stamp);
#pragma unroll 1
    for (int chunk = 0; chunk * kTileRows < run.num_rows; ++chunk) {
      Stage& stage = shared.stages[chunk % kStages];
      barrier_wait(shared_address(&shared.loaded[chunk % kStages]), chunk / kStages % 2);
      scan_chunk(stage, stage.value, matrix, threadIdx.x / 32 * 2);
      fence_async_shared();
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&shared.scanned[chunk % kStages]));
    }
    head.store_matrix(matrix, threadIdx.x);
    wait_for_inputs(nullptr);  // so that this kernel's end implies the first one's
    store_history(head, run.num_rows, threadIdx.x);
  }
}

#else

__device__ __forceinline__ void scan_run(const DeltaPrefillParams& p, const RunPlan& run, const DeltaHead& head,
                                         ScanShared& shared, uint64_t* stamp) {
  Stage& stage = shared.stages[0];
  DeltaMatrix matrix;
  head.load_matrix(matrix, threadIdx.x);
  wait_for_inputs(stamp);
  store_history(head, run.num_rows, threadIdx.x);
  const GatedNorm norm(p.op, head, run.num_rows);
  for (int chunk = 0; chunk * kTileRows < run.num_rows; ++chunk) {
    const ValueRecord& record = p.value_record(run.first_chunk + chunk, blockIdx.x);
    __syncthreads();  // all have taken the previous chunk's outputs
    copy_together<kDeltaThreads, 8>(shared_address(&stage.key), &p.key_record(run.first_chunk + chunk, blockIdx.x),
                                    sizeof(KeyRecord), threadIdx.x);
    copy_together<kDeltaThreads, 8>(shared_address(&stage.value), &record, kValueTilesBytes, threadIdx.x);
    wait_for_copies();
    __syncthreads();
    scan_chunk(stage, record, matrix, threadIdx.x / 32 * 2);
    __syncthreads();
#pragma unroll
    for (int batch = 0; batch < GatedNorm::kBatches; ++batch) {
      const int first_token = chunk * kTileRows + batch * GatedNorm::kBatchTokens;
      norm.apply(stage.value.values,
                 {load<uint4>(norm.gate_source(first_token, 0)), load<uint4>(norm.gate_source(first_token, 1))},
                 first_token);
    }
  }
  head.store_matrix(matrix, threadIdx.x);
}

#endif

static __global__ void __launch_bounds__(scan_threads(target()), 1)
    scan_kernel(const __grid_constant__ DeltaPrefillParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte delta_shared[];
  let_next_kernel_start();
  const RunPlan run = p.plan.long_runs[blockIdx.y];
  scan_run(p, run, DeltaHead(p.op, run, blockIdx.x), *reinterpret_cast<ScanShared*>(delta_shared), stamp);
}

}  // namespace outrider::kernels::cuda
