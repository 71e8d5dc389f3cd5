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
      : ChainBlock(shared), ring_bytes_(p_.ring_bytes), slots_offset_(p_.slots_offset), num_copies_(p_.num_copies) {}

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
    if (p_.attention.tiles_per_block > 0) prefetch_attention(p_.attention);
  }

 private:
  struct Slot {
    uint32_t address;
    uint32_t barrier;
  };

  // Each lane works out where one task's weights are, which serves for several slots. This warp shares a scheduler
  // with busy ones, and every instruction in these loops delays the stream.
  __device__ __forceinline__ void fetch(const BlockWork& shared_work, int range_index) {
    const TaskRange range = shared_work.ranges[range_index];
    if (range.num_slots == 0) return;
    const BlockWork work = shared_work;
    const ChainSegment& segment = p_.segments[work.segment + range_index];
    const PackedSegment& weights = segment.product.weights;
    const int slot_tasks = kGroupWarps * tasks_at_once(weights.format);
    const int num_blocks = segment.blocks_per_span;
    const int num_bytes = segment.bytes_per_strip;
    const int span_strips = num_blocks * kBandStrips;
    const int band_strips = weights.num_spans * span_strips;
    const int routed_spans = p_.segments[work.segment].product.weights.num_spans;
    const int num_used = p_.routing.num_used;
    // Lane i has the first band of choice i.
    const bool is_routed = range_index == 0 && (work.choice >= 0 || work.inverse_spans != 0);
    const int first_band =
        is_routed ? records_.choices[work.choice >= 0 ? work.choice : lane()].expert * weights.num_bands : 0;
    const std::byte* blocks = weights.blocks;
    const float* row_scales = weights.row_scales;
    const uint64_t policy = cache_policy(/*read_once=*/true);
    const int place = lane() & (slot_tasks - 1);
#pragma unroll 1
    for (int batch = range.first; batch < range.end; batch += 32) {
      const int task = batch + lane();
      const int input_span = work.span_of(task);
      const int choice = min(input_span * work.inverse_spans >> BlockWork::kInverseBits, num_used);
      const int span = input_span - choice * routed_spans;
      const uint32_t strip = work.first_strip + task - input_span * work.num_strips;
      const uint32_t band = __shfl_sync(kAllLanes, first_band, choice) + strip / kBandStrips;
      const std::byte* source =
          blocks + size_t{band * band_strips + span * span_strips + strip % kBandStrips} * num_bytes;
      // A copy takes as many strips as lie side by side.
      const bool leads = task < range.end && (place == 0 || strip == work.first_strip || strip % kBandStrips == 0);
      const uint32_t ends = __ballot_sync(kAllLanes, leads || task >= range.end) >> 1 | 1U << 31;
      const int run_bytes = __ffs(ends >> lane()) * num_bytes;
#pragma unroll 1
      for (int first = batch; first < min(batch + 32, range.end); first += slot_tasks) {
        const int block_bytes = min(slot_tasks, range.end - first) * num_bytes;
        const Slot slot = take_slot((num_blocks - 1) * slot_tasks * num_bytes + block_bytes, num_blocks * block_bytes);
        if (!leads || task - place != first) continue;
#pragma unroll 1
        for (int block = 0; block < num_blocks; ++block) {
          bulk_copy(slot.address + (block * slot_tasks + place) * num_bytes, source + block * kBandStrips * num_bytes,
                    run_bytes, slot.barrier, policy);
        }
      }
      if (span == 0 && task < range.end) {
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(row_scales + band * kBandRows + strip % kBandStrips * kStripRows));
      }
    }
  }

  // A head's matrix fills the first of three slots, so that every group of warps has one to wait for.
  __device__ __forceinline__ void fetch_state(const DeltaNetOp& op) {
    if (blockIdx.x >= op.shape.num_value_heads) return;
#pragma unroll 1
    for (int slot = 0; slot < kChainGroups; ++slot) {
      const int num_bytes = slot == 0 ? kDeltaMatrixBytes : 0;
      const auto [address, barrier] = take_slot(num_bytes, num_bytes);
      if (slot > 0 || lane() > 0) continue;
      bulk_copy(address, DeltaHead(op, records_.run, blockIdx.x).state(), num_bytes, barrier,
                cache_policy(/*read_once=*/true));
    }
  }

  // Waits for room for `num_bytes`, and has the slot's barrier expect `num_copied_bytes`. Lane i looks after slot i.
  __device__ __forceinline__ Slot take_slot(int num_bytes, int num_copied_bytes) {
    if (offset_ + num_bytes > ring_bytes_) {
      position_ += ring_bytes_ - offset_;
      offset_ = 0;
    }
    const uint32_t barriers = shared_address(records_.slot_barriers);
    const bool is_in_the_way = is_held_ && (lane() == next_ || position_ + num_bytes - own_position_ > ring_bytes_);
    const bool must_land = is_held_ && ++own_age_ == num_copies_;
    if (is_in_the_way || must_land) barrier_wait(barriers + lane() * 16 + (is_in_the_way ? 8 : 0), own_parity_);
    is_held_ = is_held_ && !is_in_the_way;
    __syncwarp();
    const Slot slot{shared_address(shared_) + slots_offset_ + offset_, barriers + next_ * 16};
    if (lane() == next_) {
      is_held_ = true;
      own_position_ = position_;
      own_parity_ ^= 1;
      own_age_ = 0;
      records_.slot_offsets[lane()] = slots_offset_ + offset_;
      barrier_expect(slot.barrier, num_copied_bytes);
    }
    next_ = next_ + 1 == kMaxChainSlots ? 0 : next_ + 1;
    offset_ += num_bytes;
    position_ += num_bytes;
    return slot;
  }

  __device__ __forceinline__ void route(int index) const {
    wait_for_inputs(nullptr);  // until then the mailbox may not be cleared yet
    const ChainPhase& phase = p_.phases[index];
    const auto [num_experts, num_used, pairs_per_row] = p_.routing;
#pragma unroll 1
    for (bool guesses = phase.guess_mail != kNoMail;; guesses = false) {
      const Router router = guesses ? Router{nullptr, num_experts, num_guesses(), num_guesses()}
                                    : Router{p_.expert_scales[index], num_experts, num_used, pairs_per_row};
      const auto* mail =
          reinterpret_cast<const float*>(records_.mailbox + (guesses ? phase.guess_mail : phase.input_mail));
      const ExpertChoice choice = num_experts <= 32    ? receive_and_choose<1>(router, mail)
                                  : num_experts <= 256 ? receive_and_choose<8>(router, mail)
                                                       : receive_and_choose<16>(router, mail);
      if (!guesses) {
        records_.choices[lane()] = choice;
        break;
      }
      prefetch_experts(index, choice.expert);
    }
    __syncwarp();
    if (lane() == 0) barrier_arrive(shared_address(records_.route_barriers + index));
  }

  // The last ranks are the least sure, and the cache has no room to spare.
  __device__ __forceinline__ int num_guesses() const { return p_.routing.num_used - p_.routing.num_used / 4; }

  // Memory is idle until the router has answered, so the likeliest experts come to the L2 cache meanwhile, a slice by
  // each block. Lane i has guess i. A look for the real logits after every two spaces them out, or mail would
  // queue behind them.
  __device__ __forceinline__ void prefetch_experts(int index, int own_expert) const {
    const PackedSegment& weights = p_.segments[p_.phases[index + lane() % 2].first].product.weights;
    const bool has_scales = lane() >= 2;
    const auto* start = has_scales ? reinterpret_cast<const std::byte*>(weights.row_scales) : weights.blocks;
    const int expert_bytes = has_scales ? weights.num_bands * kBandRows * sizeof(float)
                                        : weights.block(weights.num_bands, 0) - weights.blocks;
    const int slice_bytes = round_up<int>(ceil_div(expert_bytes, gridDim.x), 128);
    const int offset = blockIdx.x * slice_bytes;
    const int num_bytes = lane() < 4 ? min(slice_bytes, expert_bytes - offset) : 0;
#pragma unroll 1
    for (int guess = 0; guess < num_guesses(); ++guess) {
      const size_t expert = __shfl_sync(kAllLanes, own_expert, guess);
      if (num_bytes > 0) bulk_prefetch(start + expert * expert_bytes + offset, num_bytes);
      if (guess % 2 == 1 && __any_sync(kAllLanes, peek_word(records_.mailbox + p_.phases[index].input_mail) != 0))
        return;
    }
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

  __device__ __forceinline__ static void prefetch_attention(const AttentionPrefetch& next) {
    const int tile = blockIdx.x + lane() * gridDim.x;
    const int page = tile / next.tiles_per_page;
    if (lane() < next.tiles_per_block && page < next.item->end_page) {
      const std::byte* start =
          next.pages.base + next.page_table[next.item->page_table + page] * next.pages.stride_bytes;
      bulk_prefetch(start + tile % next.tiles_per_page * next.tile_bytes, next.tile_bytes);
    }
    if (blockIdx.x < 2 && lane() == 0 && next.norms[blockIdx.x] != nullptr) {
      bulk_prefetch(next.norms[blockIdx.x], next.head_size * sizeof(float));
    }
  }

  const int ring_bytes_;
  const int slots_offset_;
  const int num_copies_;
  int next_ = 0;
  int offset_ = 0;    // of the next slot, in the ring
  int position_ = 0;  // the same, counted through all rounds of the ring
  // Of the lane's own slot.
  bool is_held_ = false;
  int own_position_ = 0;
  int own_age_ = 0;  // in later slots
  uint32_t own_parity_ = 1;
};

}  // namespace outrider::kernels::cuda
