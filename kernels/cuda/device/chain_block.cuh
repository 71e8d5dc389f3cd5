// What the warps of a chain's block share.
//
// A block owns whole strips of each matrix, so no sum passes between blocks. A task is one span of one strip, and tasks
// run through the block's strips first, which lie side by side. A slot of the ring holds the tasks that one group of
// warps takes at a time, block by block, and the groups take slots in turn.
#pragma once

#include "kernels/cuda/chain_params.h"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/device/routing.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kGroupWarps = 4;  // one for each of a multiprocessor's schedulers
inline constexpr int kChainGroups = kChainWarps / kGroupWarps;
static_assert(kMaxChainSlots % kChainGroups == 0, "each barrier must belong to one group");

// A task's products wait for one another, so a warp interleaves two where the code and the slot stay small.
__device__ constexpr int tasks_at_once(WeightFormat format) {
  using enum WeightFormat;
  return format == kQ4_K || format == kQ5_K || format == kQ6_K || format == kQ4_0 || format == kMXFP4 ? 2 : 1;
}

// Consecutive tasks in one segment.
struct TaskRange {
  int first = 0;
  int end = 0;
  int num_slots = 0;
};

// The block's part of a phase that multiplies.
struct alignas(16) BlockWork {
  static constexpr int kInverseBits = 19;  // exact for as many tasks as have room for their sums

  int segment = 0;
  int choice = -1;  // for a routed expert's gate and up
  int first_strip = 0;
  int num_strips = 0;  // 0 if the block has nothing to do
  int num_spans = 0;   // of its input; for kDown, of all choices end to end
  int inverse_strips = 0;
  int inverse_spans = 0;  // kDown: of a routed expert's spans
  int num_finishers = 0;  // threads that each write one pair of rows of one choice
  TaskRange ranges[2];    // the second is the shared expert's in kDown, and otherwise empty

  __device__ __forceinline__ int span_of(int task) const { return task * inverse_strips >> kInverseBits; }
};

struct alignas(16) ChainRecords {
  ChainParams params;
  uint64_t slot_barriers[2 * kMaxChainSlots];
  uint64_t route_barriers[kMaxChainPhases];  // of kGateUp phases: the choices are there
  int slot_offsets[kMaxChainSlots];          // in shared memory
  BlockWork works[kMaxChainPhases];
  ExpertChoice choices[32];
  RunPlan run;
  float norm_scratch[2][8];
  std::byte* mailbox;
  std::byte* next_mailbox;
  bool writes_stream;
};

static_assert(sizeof(ChainRecords) <= kChainRecordBytes);

class ChainBlock {
 public:
  __device__ __forceinline__ explicit ChainBlock(std::byte* shared)
      : shared_(shared), records_(*reinterpret_cast<ChainRecords*>(shared)), p_(records_.params) {}

  __device__ __forceinline__ BlockWork plan_work(const ChainPhase& phase) const {
    BlockWork work{.segment = phase.first};
    const ChainSegment* segments = p_.segments + phase.first;
    const bool is_down = phase.kind == PhaseKind::kDown;
    int index = blockIdx.x;
    if (phase.kind == PhaseKind::kGateUp && index < p_.routing.num_used * segments[0].num_blocks) {
      work.choice = index / segments[0].num_blocks;
      index %= segments[0].num_blocks;
    } else if (!is_down) {
      for (int i = 1; i < phase.num_segments; ++i) work.segment += index >= segments[i].first_block;
      index -= p_.segments[work.segment].first_block;
    }
    const ChainSegment& segment = p_.segments[work.segment];
    if (index < 0 || index >= segment.num_blocks) return work;
    work.first_strip = index * segment.num_strips / segment.num_blocks;
    work.num_strips = (index + 1) * segment.num_strips / segment.num_blocks - work.first_strip;
    work.inverse_strips = ceil_div(1 << BlockWork::kInverseBits, work.num_strips);
    work.num_finishers = work.num_strips * kStripPairs * (is_down ? p_.routing.pairs_per_row : 1);
    const auto append = [&](const ChainSegment& source, int num_copies) {
      const int first = work.num_spans * work.num_strips;
      work.num_spans += num_copies * source.product.weights.num_spans;
      const int end = work.num_spans * work.num_strips;
      const int slot_tasks = kGroupWarps * tasks_at_once(source.product.weights.format);
      return TaskRange{first, end, ceil_div(end - first, slot_tasks)};
    };
    work.ranges[0] = append(segment, is_down ? p_.routing.num_used : 1);
    if (is_down) work.inverse_spans = ceil_div(1 << BlockWork::kInverseBits, segment.product.weights.num_spans);
    if (is_down && phase.num_segments > 1) work.ranges[1] = append(segments[1], 1);
    return work;
  }

 protected:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }

  // Of a span of the input: 0 but in kDown.
  __device__ __forceinline__ int choice_of(const BlockWork& work, int span) const {
    return min(span * work.inverse_spans >> BlockWork::kInverseBits, p_.routing.num_used);
  }

  __device__ __forceinline__ Ring make_ring(int first = 0) const {
    return {shared_address(records_.slot_barriers), kMaxChainSlots, first};
  }

  std::byte* shared_;
  ChainRecords& records_;
  ChainParams& p_;
};

}  // namespace outrider::kernels::cuda
