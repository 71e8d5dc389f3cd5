// The warp of a chain's block that runs ahead of the others and fills the ring. It routes too, since it is the first
// to need the experts.
#pragma once

#include "kernels/cuda/device/chain_block.cuh"
#include "kernels/cuda/device/delta_state.cuh"
#include "kernels/cuda/device/mail.cuh"

namespace outrider::kernels::cuda {

class ChainFetcher : ChainBlock {
 public:
  __device__ __forceinline__ explicit ChainFetcher(std::byte* shared)
      : ChainBlock(shared), next_(make_ring()), landing_(make_ring()), oldest_(make_ring()) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int index = 0; index < p_.num_phases; ++index) {
      const ChainPhase& phase = p_.phases[index];
      if (phase.num_segments == 0) {
        prefetch_for(phase);
        if (phase.kind == PhaseKind::kDelta) fetch_state(p_.deltas[phase.first]);
        continue;
      }
      const BlockWork& work = records_.works[index];
      const bool routes = phase.kind == PhaseKind::kGateUp;
      if (routes && work.choice >= 0) route(index);
#pragma unroll 1
      for (int i = 0; i < 2; ++i) fetch(work, i);
      if (routes && work.choice < 0) route(index);
    }
  }

 private:
  // Where one task's weights are. Issuing a copy is slow, so each takes as many strips as lie side by side in a slot.
  struct Source {
    const std::byte* strips;
    int run_bytes;        // 0 for a task that is part of an earlier one's copy, or past the end
    const float* scales;  // null but in a first span
  };

  // Of tasks `batch` to `batch + 31`, one for each lane.
  __device__ __forceinline__ Source locate(const BlockWork& work, int range_index, int batch) const {
    const int end = work.ranges[range_index].end;
    const ChainSegment& segment = p_.segments[work.segment + range_index];
    const PackedSegment& weights = segment.product.weights;
    const bool is_routed = range_index == 0 && (work.choice >= 0 || work.inverse_spans != 0);
    const int task = min(batch + lane(), end - 1);
    const int input_span = work.span_of(task);
    const int choice = choice_of(work, input_span);
    const int span = input_span - choice * p_.segments[work.segment].product.weights.num_spans;
    const int expert = is_routed ? records_.choices[max(choice, work.choice)].expert : 0;
    const uint32_t strip = work.first_strip + task - input_span * work.num_strips;
    const uint32_t band = expert * weights.num_bands + strip / kBandStrips;
    const size_t index =
        (band * weights.num_spans + span) * segment.blocks_per_span * kBandStrips + strip % kBandStrips;
    const bool is_live = batch + lane() < end;
    const bool leads = (lane() & (kGroupWarps * tasks_at_once(weights.format) - 1)) == 0 || strip == work.first_strip ||
                       strip % kBandStrips == 0;
    const uint32_t ends = __ballot_sync(kAllLanes, leads || !is_live) >> 1 | 1U << 31;
    return {weights.blocks + index * segment.bytes_per_strip,
            leads && is_live ? __ffs(ends >> lane()) * segment.bytes_per_strip : 0,
            span == 0 ? weights.row_scales + band * kBandRows + strip % kBandStrips * kStripRows : nullptr};
  }

  __device__ __forceinline__ void fetch(const BlockWork& work, int range_index) {
    const TaskRange range = work.ranges[range_index];
    if (range.num_slots == 0) return;
    const ChainSegment& segment = p_.segments[work.segment + range_index];
    const int slot_tasks = kGroupWarps * tasks_at_once(segment.product.weights.format);
    const int num_blocks = segment.blocks_per_span;
    const int num_bytes = segment.bytes_per_strip;
    const uint64_t policy = cache_policy(/*read_once=*/true);
    int prefetched = range.first;
#pragma unroll 1
    for (int batch = range.first; batch < range.end; batch += 32) {
#pragma unroll 1
      for (; prefetched < min(range.end, batch + 32 * p_.prefetched_batches); prefetched += 32) {
        const Source ahead = locate(work, range_index, prefetched);
#pragma unroll 1
        for (int block = 0; ahead.run_bytes > 0 && block < num_blocks; ++block) {
          bulk_prefetch(ahead.strips + block * kBandStrips * num_bytes, ahead.run_bytes, policy);
        }
      }
      const auto [source, run_bytes, scales] = locate(work, range_index, batch);
      if (scales != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(scales));
#pragma unroll 1
      for (int first = 0; first < min(32, range.end - batch); first += slot_tasks) {
        const int num_tasks = min(slot_tasks, range.end - batch - first);
        const int block_stride = slot_tasks * num_bytes;
        const int last_block_bytes = num_tasks * num_bytes;
        const uint32_t destination =
            (lane() - first) * num_bytes +
            take_slot((num_blocks - 1) * block_stride + last_block_bytes, num_blocks * last_block_bytes);
#pragma unroll 1
        for (int block = 0; run_bytes > 0 && lane() >= first && lane() < first + num_tasks && block < num_blocks;
             ++block) {
          bulk_copy(destination + block * block_stride, source + block * kBandStrips * num_bytes, run_bytes,
                    next_.filled(), policy);
        }
        next_.advance();
      }
    }
  }

  // A head's matrix fills the first of three slots, so that every group of warps has one to wait for.
  __device__ __forceinline__ void fetch_state(const DeltaNetOp& op) {
    if (blockIdx.x >= op.shape.num_value_heads) return;
#pragma unroll 1
    for (int slot = 0; slot < kChainGroups; ++slot, next_.advance()) {
      const int num_bytes = slot == 0 ? kDeltaMatrixBytes : 0;
      const uint32_t destination = take_slot(num_bytes, num_bytes);
      if (slot > 0 || lane() > 0) continue;
      bulk_copy(destination, DeltaHead(op, records_.run, blockIdx.x).state(), num_bytes, next_.filled(),
                cache_policy(/*read_once=*/true));
    }
  }

  // Waits for room, and returns the shared address of a slot of `num_bytes`, whose barrier expects `num_copied_bytes`.
  __device__ __forceinline__ uint32_t take_slot(int num_bytes, int num_copied_bytes) {
    const int ring_bytes = p_.ring_bytes;
    if (offset_ + num_bytes > ring_bytes) {
      position_ += ring_bytes - offset_;
      offset_ = 0;
    }
    if (num_landing_ < p_.num_copies) {
      ++num_landing_;
    } else {
      landing_.wait_filled();
      landing_.advance();
    }
    for (; num_held_ > 0; --num_held_, oldest_.advance()) {
      const int oldest_position = __shfl_sync(kAllLanes, slot_position_, oldest_.index);
      if (num_held_ < kMaxChainSlots && position_ + num_bytes - oldest_position <= ring_bytes) break;
      barrier_wait(oldest_.emptied(), oldest_.parity);
    }
    const int offset = p_.slots_offset + offset_;
    __syncwarp();
    if (lane() == next_.index) {
      slot_position_ = position_;
      records_.slot_offsets[lane()] = offset;
      barrier_expect(next_.filled(), num_copied_bytes);
    }
    __syncwarp();
    ++num_held_;
    offset_ += num_bytes;
    position_ += num_bytes;
    return shared_address(shared_) + offset;
  }

  __device__ __forceinline__ void route(int index) const {
    wait_for_inputs(nullptr);  // until then the mailbox may not be cleared yet
    const auto [num_experts, num_used, pairs_per_row] = p_.routing;
    const Router router{p_.expert_scales[index], num_experts, num_used, pairs_per_row};
    const auto* mail = reinterpret_cast<const float*>(records_.mailbox + p_.phases[index].input_mail);
    records_.choices[lane()] = num_experts <= 32    ? receive_and_choose<1>(router, mail)
                               : num_experts <= 256 ? receive_and_choose<8>(router, mail)
                                                    : receive_and_choose<16>(router, mail);
    __syncwarp();
    if (lane() == 0) barrier_arrive(shared_address(records_.route_barriers + index));
  }

  template <int kLaneExperts>
  __device__ __forceinline__ static ExpertChoice receive_and_choose(const Router& router, const float* mail) {
    const int last = router.num_experts - (router.pairs_per_row > router.num_used ? 0 : 1);
    float logits[kLaneExperts];
    uint32_t gate;
    for (Patience patience;; patience.spend()) {
      gate = peek_word(mail + last);
      bool has_all = gate != 0;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const uint32_t word = peek_word(mail + min(i * 32 + lane(), last));
        logits[i] = __uint_as_float(~word);
        has_all &= word != 0;
      }
      if (__all_sync(kAllLanes, has_all)) break;
    }
    return choose_experts(router, logits, __uint_as_float(~gate));
  }

  // What the computing warps will want when they come to a phase without weights.
  __device__ __forceinline__ void prefetch_for(const ChainPhase& phase) const {
    if (phase.kind == PhaseKind::kNorm) {
      const Stream& norm = p_.norms[phase.first];
      const float* weights = lane() == 0 ? norm.norm_weight : lane() == 1 ? norm.branch_norm : nullptr;
      if (blockIdx.x == gridDim.x - 1 && weights != nullptr) bulk_prefetch(weights, p_.width * sizeof(float));
      return;
    }
    const DeltaNetOp& op = p_.deltas[phase.first];
    if (blockIdx.x >= op.shape.num_value_heads) return;
    const DeltaHead head(op, records_.run, blockIdx.x);
    if (lane() < 3) {
      bulk_prefetch(op.conv_weight + head.channel(lane() * kDeltaHead) * kConvTaps,
                    kDeltaHead * kConvTaps * sizeof(float));
    } else if (lane() == 3) {
      bulk_prefetch(head.history(0, 0), kConvHistory * kHeadChannels * sizeof(__half));
    } else if (lane() < 7) {
      const float* values =
          lane() == 4 ? op.norm_weight : (lane() == 5 ? op.decay_rate : op.decay_bias) + blockIdx.x / 4 * 4;
      bulk_prefetch(values, (lane() == 4 ? kDeltaHead : 4) * sizeof(float));
    }
  }

  Ring next_;
  Ring landing_;  // the oldest slot that may still be on its way
  Ring oldest_;   // and the oldest that may still be read
  int num_landing_ = 0;
  int num_held_ = 0;
  int offset_ = 0;         // of the next slot, in the ring
  int position_ = 0;       // the same, counted through all rounds of the ring
  int slot_position_ = 0;  // lane i has that of slot i
};

}  // namespace outrider::kernels::cuda
