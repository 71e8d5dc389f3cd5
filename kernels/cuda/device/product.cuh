// The product of packed weights and FP16 rows, for decode, prefill and experts.
//
// The weights are the tensor cores' 64-row operand, unpacked in registers, and the input rows are the other one, so
// the cost of unpacking is the same for one row as for 256. Two warpgroups compute. One more warp streams weights into
// a ring in shared memory, starting before the previous kernel has ended, and the rest fill a ring of inputs.
#pragma once

#include "kernels/cuda/device/product_epilogue.cuh"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/device/warpgroup.cuh"
#include "kernels/cuda/device/weight_formats.cuh"
#include "kernels/step.h"

namespace outrider::kernels::cuda {

template <int kRows>
class Product {
  static constexpr ProductGeometry kGeometry{kRows, target()};
  static constexpr bool kIsHopper = target().is_hopper;
  static constexpr bool kSumsSpansApart = kRows <= kInvariantRows && !target().is_volta();
  static constexpr int kComputeThreads = kBandStrips * 32;
  static constexpr int kGatherThreads = kGeometry.num_threads() - kComputeThreads - 32;
  static constexpr int kStagePanels = kGeometry.stage_panels();
  static constexpr int kStageColumns = kStagePanels * kPanelColumns;
  static constexpr int kNumStages = kGeometry.num_stages();
  static constexpr int kPanelBytes = kGeometry.panel_bytes();
  static constexpr int kStageBytes = kGeometry.stage_bytes();
  static constexpr int kBarriersOffset = kGeometry.barriers_offset();
  static constexpr int kWeightsOffset = kGeometry.weights_offset();
  static constexpr bool kNeedsMoreRegisters = kRows > 128;

 public:
  __device__ __forceinline__ Product(const ProductParams& p, std::byte* shared)
      : p_(p),
        shared_(shared),
        weights_{shared_address(shared) + kBarriersOffset, p.num_slots},
        inputs_{shared_address(shared) + kBarriersOffset + kMaxWeightSlots * 16, kNumStages} {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    const bool is_dense = p_.experts.tiles == nullptr;
    if (threadIdx.x < kMaxWeightSlots + kNumStages) {
      const uint32_t filled = weights_.barriers + threadIdx.x * 16;
      const bool is_of_weights = threadIdx.x < kMaxWeightSlots;
      const int num_copying_warps = is_of_weights ? 1 : kGatherThreads / 32;
      barrier_init(filled, kIsHopper && (is_dense || is_of_weights) ? 1 : num_copying_warps * kCopyArrivalsPerWarp);
      barrier_init(filled + 8, kBandStrips);
      fence_async_shared();
    }
    __syncthreads();
    let_next_kernel_start();

    const int warp = uniform(threadIdx.x / 32);
    if (warp < kBandStrips) {
      if constexpr (kNeedsMoreRegisters) grow_registers<kRows <= 192 ? 192 : 208>();
      wait_for_inputs(stamp);
      compute(warp, threadIdx.x % 32);
    } else {
      if constexpr (kNeedsMoreRegisters) shrink_registers<kRows <= 192 ? 120 : 88>();
      if (!is_dense) wait_for_inputs(nullptr);
      if (warp == kBandStrips) {
        if (!kIsHopper || threadIdx.x % 32 == 0) load_weights();
      } else if (!is_dense || !kIsHopper) {
        if (is_dense) wait_for_inputs(nullptr);
        gather_inputs(threadIdx.x - kComputeThreads - 32, is_dense && !kIsHopper);
      } else if constexpr (kIsHopper) {
        if (threadIdx.x == kComputeThreads + 32) load_inputs();
      }
    }
  }

 private:
  __device__ __forceinline__ void load_weights() {
    [[maybe_unused]] uint64_t policy = 0;
    if constexpr (kIsHopper) policy = cache_policy(/*read_once=*/p_.num_row_tiles <= 1);
    Schedule<kRows> schedule(p_);
    for (Piece piece; schedule.next(piece);) {
      const PackedSegment& weights = p_.segments[piece.segment].weights;
      const int num_bytes = block_bytes(weights.format);
      const std::byte* source = weights.block(piece.stored_band, piece.first_span * span_blocks(weights.format));
      for (int left = (piece.end_span - piece.first_span) * span_blocks(weights.format); left > 0; --left) {
        const uint32_t slot = shared_address(shared_) + kWeightsOffset + weights_.index * p_.slot_bytes;
        if (!target().has_async_copies() && left > 1)
          prefetch_together(source + num_bytes, num_bytes, threadIdx.x % 32);
        weights_.wait_emptied();
        if constexpr (kIsHopper) {
          barrier_expect(weights_.filled(), num_bytes);
          bulk_copy(slot, source, num_bytes, weights_.filled(), policy);
        } else {
          copy_together<32, 12>(slot, source, num_bytes, threadIdx.x % 32);
          barrier_arrive_after_copies(weights_.filled());
        }
        weights_.advance();
        source += num_bytes;
      }
    }
    if constexpr (!kIsHopper) wait_for_copies();
  }

  __device__ __forceinline__ void load_inputs() {
    prefetch_tensor_map(&p_.input_map);
    Schedule<kRows> schedule(p_);
    Piece piece;
    bool more = schedule.next(piece);
    wait_for_inputs(nullptr);
    for (; more; more = schedule.next(piece)) {
      for (int column = piece.first_span * kSpanColumns; column < piece.end_span * kSpanColumns;
           column += kStageColumns) {
        inputs_.wait_emptied();
        barrier_expect(inputs_.filled(), kStageBytes);
#pragma unroll
        for (int panel = 0; panel < kStagePanels; ++panel) {
          box_copy(stage_address() + panel * kPanelBytes, &p_.input_map, column + panel * kPanelColumns,
                   piece.first_row, inputs_.filled());
        }
        inputs_.advance();
      }
    }
  }

  // Rows past the tile's last keep stale values, which only reach sums that are never written out.
  __device__ __forceinline__ void gather_inputs(int thread, bool is_dense) {
    constexpr int kRowVectors = kStageColumns / 8;
    constexpr int kRowsAtOnce = kGatherThreads / kRowVectors;
    constexpr int kThreadRows = (kRows + kRowsAtOnce - 1) / kRowsAtOnce;
    const int vector = thread % kRowVectors;
    const int first_row = thread / kRowVectors;
    Schedule<kRows> schedule(p_);
    for (Piece piece; schedule.next(piece);) {
      int input_rows[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int row = first_row + i * kRowsAtOnce;
        input_rows[i] = row >= piece.num_rows ? -1
                        : is_dense            ? piece.first_row + row
                                              : p_.input_rows[piece.first_row + row];
      }
      const int num_inputs = p_.segments[piece.segment].num_inputs;
#pragma unroll 1
      for (int column = piece.first_span * kSpanColumns + vector * 8; column < piece.end_span * kSpanColumns;
           column += kStageColumns) {
        const bool present = column < num_inputs;
        const auto* source = reinterpret_cast<const std::byte*>(p_.input + (present ? column : 0));
        const uint32_t panel = stage_address() + vector / 8 * kPanelBytes;
        inputs_.wait_emptied();
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
          vector_copy_if(input_rows[i] >= 0, panel + panel_offset(first_row + i * kRowsAtOnce, vector % 8),
                         source + int64_t{input_rows[i]} * p_.input_row_bytes, present);
        }
        barrier_arrive_after_copies(inputs_.filled());
        inputs_.advance();
      }
    }
    wait_for_copies();
  }

  __device__ __forceinline__ void compute(int warp, int lane) {
    Schedule<kRows> schedule(p_);
    for (Piece piece; uniform(schedule.next(piece));) {
      piece.make_uniform();
      const PackedSegment& weights = p_.segments[piece.segment].weights;
      const auto scales =
          load<float2>(weights.row_scales + (piece.stored_band * kBandStrips + warp) * kStripRows + lane / 4 * 2);
      float sums[kRows / 2] = {};
      with_format(weights.format, [&](auto format) {
        constexpr WeightFormat kFormat = decltype(format)::kValue;
        if constexpr (kRows <= kInvariantRows || !kIsHopper) {
          accumulate_by_warp<kFormat>(weights, piece.end_span - piece.first_span, warp, lane, sums);
        } else {
          accumulate_by_warpgroup<kFormat>(weights, piece.end_span - piece.first_span, warp, lane, sums);
        }
      });
      settle(sums);
      const bool is_whole = piece.end_span - piece.first_span == weights.num_spans;
      if (is_whole || join_parts(p_, piece, warp, lane, sums)) write_results(p_, piece, warp, lane, scales, sums);
    }
  }

  // With few rows, a warpgroup's products cost more in waiting than in arithmetic. A warp's own need no hand-shakes.
  // Each span is then summed by itself, as the strip kernels sum it.
  template <WeightFormat kFormat>
  __device__ __forceinline__ void accumulate_by_warp(const PackedSegment& weights, int num_spans, int warp, int lane,
                                                     float (&sums)[kRows / 2]) {
    constexpr int kBlockChunks = block_columns(kFormat) / kChunkColumns;
    const std::byte* strip = nullptr;
    typename Strip<kFormat>::Header header;
#pragma unroll 1
    for (int span = 0; span < num_spans; ++span) {
      float span_sums[kRows / 2] = {};
#pragma unroll
      for (int chunk = 0; chunk < kSpanColumns / kChunkColumns; ++chunk) {
        if (chunk % kStagePanels == 0) inputs_.wait_filled();
        if (chunk % kBlockChunks == 0) {
          strip = wait_strip(warp * strip_bytes_of<kFormat>(weights));
          header = Strip<kFormat>::load_header(strip, lane, weights);
        }
        const auto loaded = Strip<kFormat>::load_chunk(strip, chunk % kBlockChunks, lane);
        StepOperands operands[kChunkSteps];
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
          Strip<kFormat>::unpack(header, loaded, chunk % kBlockChunks, step, operands[step]);
        }
        multiply_chunk(operands, stage_address() + chunk % kStagePanels * kPanelBytes, lane,
                       kSumsSpansApart ? span_sums : sums);
        // An arrival can overtake the warp's loads, and the copy engine would then too. So it waits for their results.
        static_assert(!kIsHopper || kRows <= 16, "these two sums must depend on every load");
        const bool signals = lane == 0 && (!kIsHopper || is_number(span_sums[0] + span_sums[kRows / 2 - 1]));
        if (chunk % kBlockChunks == kBlockChunks - 1) weights_.release(signals);
        if (chunk % kStagePanels == kStagePanels - 1) inputs_.release(signals);
      }
#pragma unroll
      for (int i = 0; kSumsSpansApart && i < kRows / 2; ++i) sums[i] += span_sums[i];
    }
  }

  // Always true of a sum, whose NaN has other bits; but the compiler cannot know that.
  __device__ __forceinline__ static bool is_number(float sum) { return __float_as_uint(sum) != ~0U; }

  __device__ __forceinline__ static void multiply_chunk(const StepOperands (&operands)[kChunkSteps], uint32_t panel,
                                                        int lane, float (&sums)[kRows / 2]) {
    if constexpr (!kSumsSpansApart) {
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step)
        accumulate(sums, operands[step], SharedOperand(panel).columns(step));
    } else {
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int half = i / (kRows / 8);  // of the chunk
        const int first_row = i % (kRows / 8) * 8;
        uint32_t inputs[4];
        load_blocks(inputs, panel + first_row * kPanelRowBytes + panel_offset(lane % 8, half * 4 + lane / 8));
        warp_multiply(sums + first_row / 2, operands[2 * half], inputs[0], inputs[1]);
        warp_multiply(sums + first_row / 2, operands[2 * half + 1], inputs[2], inputs[3]);
      }
    }
  }

  // A warp cannot run far ahead of its products, so unpacking is spread between them, a step at a time.
  template <WeightFormat kFormat>
  __device__ __forceinline__ void accumulate_by_warpgroup(const PackedSegment& weights, int num_spans, int warp,
                                                          int lane, float (&sums)[kRows / 2]) {
    constexpr int kBlockChunks = block_columns(kFormat) / kChunkColumns;
    constexpr int kStepsLeftRunning = kRows <= 64 ? 1 : 2;  // light kernels have no registers to spare
    const std::byte* strip = nullptr;
    typename Strip<kFormat>::Header header;
    SharedOperand stage(0);
    uint32_t stage_to_release = 0;
    pin(sums);
#pragma unroll 1
    for (int span = 0; span < num_spans; ++span) {
#pragma unroll
      for (int chunk = 0; chunk < kSpanColumns / kChunkColumns; ++chunk) {
        const bool starts_stage = chunk % kStagePanels == 0;
        if (chunk % kBlockChunks == 0) {
          strip = wait_strip(warp * strip_bytes_of<kFormat>(weights));
          header = Strip<kFormat>::load_header(strip, lane, weights);
        }
        const auto loaded = Strip<kFormat>::load_chunk(strip, chunk % kBlockChunks, lane);
        if (starts_stage) {
          inputs_.wait_filled();
          stage = SharedOperand(stage_address());
        }
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
          StepOperands operands[1];
          Strip<kFormat>::unpack(header, loaded, chunk % kBlockChunks, step, operands[0]);
          pin(operands);
          begin_products();
          multiply(sums, operands[0], stage.advanced(chunk % kStagePanels * kPanelBytes).columns(step));
          commit_products();
          wait_products<kStepsLeftRunning>();
          if (starts_stage && chunk > 0 && step == kStepsLeftRunning - 1 && lane == 0) barrier_arrive(stage_to_release);
        }
        if (chunk % kBlockChunks == kBlockChunks - 1) weights_.release(lane == 0);
        if (chunk % kStagePanels == kStagePanels - 1) {
          stage_to_release = inputs_.emptied();
          inputs_.advance();
        }
      }
      wait_products<0>();  // ptxas serialises all products if any is left running across the loop's end
      if (lane == 0) barrier_arrive(stage_to_release);
    }
    pin(sums);
  }

  __device__ __forceinline__ const std::byte* wait_strip(int offset_bytes) const {
    weights_.wait_filled();
    return shared_ + kWeightsOffset + weights_.index * p_.slot_bytes + offset_bytes;
  }

  __device__ __forceinline__ uint32_t stage_address() const {
    return shared_address(shared_) + inputs_.index * kStageBytes;
  }

  const ProductParams& p_;
  std::byte* shared_;
  Ring weights_;
  Ring inputs_;
};

// Two light blocks fit a multiprocessor's registers; up to 16 rows, so does a small kernel's beside them.
template <int kRows>
__global__ void __maxnreg__(kRows > 64 || !target().has_async_copies() ? 168
                            : kRows <= 16                              ? 80
                                                                       : 96)
    product_kernel(const __grid_constant__ ProductParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte product_shared[];
  const EndStamp end_stamp(stamp);
  if constexpr (ProductGeometry{kRows, target()}.exists()) Product<kRows>(p, product_shared).run(stamp);
}

template <int kRows>
ProductKernel product_kernel_for() {
  return product_kernel<kRows>;
}

}  // namespace outrider::kernels::cuda
