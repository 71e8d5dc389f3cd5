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
      : ChainBlock(shared), ring_(make_ring()), oldest_(make_ring()) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int index = 0; index < p_.num_phases; ++index) {
      const ChainPhase& phase = p_.phases[index];
      if (phase.num_segments == 0) {
        if (p_.prefetches) prefetch_for(phase);
        continue;
      }
      const BlockWork work = records_.works[index];
      const bool routes = phase.kind == PhaseKind::kGateUp;
      if (routes && work.choice >= 0) route(index);
      fetch(work);
      if (routes && work.choice < 0) route(index);
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }

  __device__ __forceinline__ void fetch(const BlockWork& work) {
    const uint64_t policy = cache_policy(/*read_once=*/true);
#pragma unroll 1
    for (int first = 0; first < work.num_tasks(); first += work.slot_tasks) {
      const int task = min(first + lane(), work.num_tasks() - 1);
      const bool is_live = lane() < work.slot_tasks && task == first + lane();
      const auto [segment, choice, span] = locate(work, work.span_of(task));
      const PackedSegment& weights = segment->product.weights;
      const uint32_t strip = work.first_strip + task - work.span_of(task) * work.num_strips;
      const uint32_t band = expert_of(choice) * weights.num_bands + strip / kBandStrips;
      const int num_blocks = segment->blocks_per_span;
      const int num_bytes = segment->bytes_per_strip;
      const std::byte* source =
          weights.blocks +
          static_cast<size_t>((band * weights.num_spans + span) * num_blocks * kBandStrips + strip % kBandStrips) *
              num_bytes;
      const uint32_t destination =
          shared_address(shared_) + p_.slots_offset + ring_.index * kChainSlotBytes + lane() * work.task_bytes;
      const int slot_bytes = __reduce_add_sync(kAllLanes, is_live ? num_blocks * num_bytes : 0);

      if (num_slots_asked_ < p_.num_copies) {
        ++num_slots_asked_;
      } else {
        oldest_.wait_filled();
        oldest_.advance();
      }
      ring_.wait_emptied();
      __syncwarp();
      if (lane() == 0) barrier_expect(ring_.filled(), slot_bytes);
      __syncwarp();
#pragma unroll 1
      for (int block = 0; is_live && block < num_blocks; ++block) {
        bulk_copy(destination + block * num_bytes, source + block * kBandStrips * num_bytes, num_bytes, ring_.filled(),
                  policy);
      }
      if (p_.prefetches && is_live && span == 0) {
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(weights.row_scales + band * kBandRows + strip % kBandStrips * kStripRows));
      }
      ring_.advance();
    }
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
    } else if (lane() == 4) {
      bulk_prefetch(head.state(), kDeltaMatrixBytes);
    }
  }

  Ring ring_;
  Ring oldest_;  // of the slots that may still be on their way
  int num_slots_asked_ = 0;
};

}  // namespace outrider::kernels::cuda
