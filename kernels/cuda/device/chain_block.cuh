// What the warps of a chain's block share.
//
// A block owns whole strips of each matrix, so no sum passes between blocks. A task is one span of one strip, and a
// slot of the ring holds a few consecutive tasks. Tasks run through the block's strips first, which lie side by side.
#pragma once

#include "kernels/cuda/chain_params.h"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/device/routing.cuh"

namespace outrider::kernels::cuda {

// The block's part of a phase that multiplies.
struct BlockWork {
  static constexpr int kInverseBits = 19;  // exact for as many tasks as have room for their sums

  int segment = 0;
  int choice = -1;  // for a routed expert's gate and up
  int first_strip = 0;
  int num_strips = 0;  // 0 if the block has nothing to do
  int num_spans = 0;   // of its input; for kDown, of all choices end to end
  int task_bytes = 0;
  int slot_tasks = 0;
  int inverse_strips = 0;
  int inverse_spans = 0;  // kDown: of a routed expert's spans

  __device__ __forceinline__ int num_tasks() const { return num_strips * num_spans; }
  __device__ __forceinline__ int span_of(int task) const { return task * inverse_strips >> kInverseBits; }
};

struct alignas(16) ChainRecords {
  ChainParams params;
  alignas(16) uint64_t barriers[2 * kMaxChainSlots];
  BlockWork works[kMaxChainPhases];
  ExpertChoice choices[32];  // written before the first slot that depends on them is filled
  RunPlan run;
  float norm_scratch[2][8];
  std::byte* mailbox;
  std::byte* next_mailbox;
  bool writes_stream;
};

static_assert(sizeof(ChainRecords) <= kChainRecordBytes);

// Where a span of a block's input meets the weights.
struct SpanSource {
  const ChainSegment* segment;
  int choice;  // -1 for a matrix without experts
  int span;
};

class ChainBlock {
 public:
  __device__ __forceinline__ explicit ChainBlock(std::byte* shared)
      : shared_(shared), records_(*reinterpret_cast<ChainRecords*>(shared)), p_(records_.params) {}

  __device__ __forceinline__ BlockWork plan_work(const ChainPhase& phase) const {
    BlockWork work{.segment = phase.first};
    const ChainSegment* segments = p_.segments + phase.first;
    int index = blockIdx.x;
    if (phase.kind == PhaseKind::kGateUp && index < p_.routing.num_used * segments[0].num_blocks) {
      work.choice = index / segments[0].num_blocks;
      index %= segments[0].num_blocks;
    } else if (phase.kind != PhaseKind::kDown) {
      for (int i = 1; i < phase.num_segments; ++i) work.segment += index >= segments[i].first_block;
      index -= p_.segments[work.segment].first_block;
    }
    const ChainSegment& segment = p_.segments[work.segment];
    work.num_spans = segment.product.weights.num_spans;
    if (index >= segment.num_blocks) return work;
    work.first_strip = index * segment.num_strips / segment.num_blocks;
    work.num_strips = (index + 1) * segment.num_strips / segment.num_blocks - work.first_strip;
    work.task_bytes = segment.task_bytes();
    work.inverse_strips = ceil_div(1 << BlockWork::kInverseBits, work.num_strips);
    if (phase.kind == PhaseKind::kDown) {
      work.inverse_spans = ceil_div(1 << BlockWork::kInverseBits, work.num_spans);
      work.num_spans *= p_.routing.num_used;
      if (phase.num_segments > 1) {
        work.num_spans += segments[1].product.weights.num_spans;
        work.task_bytes = max(work.task_bytes, segments[1].task_bytes());
      }
    }
    work.slot_tasks = min(kChainWarps, kChainSlotBytes / work.task_bytes);
    return work;
  }

 protected:
  __device__ __forceinline__ SpanSource locate(const BlockWork& work, int span) const {
    const ChainSegment* segment = p_.segments + work.segment;
    if (work.inverse_spans == 0) return {segment, work.choice, span};
    const int num_used = p_.routing.num_used;
    const int choice = min(span * work.inverse_spans >> BlockWork::kInverseBits, num_used);
    return {segment + (choice == num_used), choice == num_used ? -1 : choice,
            span - choice * segment->product.weights.num_spans};
  }

  __device__ __forceinline__ int expert_of(int choice) const {
    return choice < 0 ? 0 : records_.choices[choice].expert;
  }
  __device__ __forceinline__ Ring make_ring() const { return {shared_address(records_.barriers), p_.num_slots}; }

  std::byte* shared_;
  ChainRecords& records_;
  ChainParams& p_;
};

}  // namespace outrider::kernels::cuda
