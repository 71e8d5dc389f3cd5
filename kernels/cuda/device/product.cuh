// The product of packed weights and FP16 rows, for decode, prefill and experts.
//
// The weights are the tensor cores' 64-row operand, unpacked in registers, and the input rows are the other one, so
// the cost of unpacking is the same for one row as for 256. Two warpgroups compute. One more warp streams weights into
// a ring in shared memory, starting before the previous kernel has ended, and the rest fill a ring of inputs.
#pragma once

#include "kernels/cuda/device/product_epilogue.cuh"
#include "kernels/cuda/device/product_loader.cuh"
#include "kernels/cuda/device/warpgroup.cuh"
#include "kernels/cuda/device/weight_formats.cuh"
#include "kernels/step.h"

namespace outrider::kernels::cuda {

// The two warpgroups that compute.
template <int kRows, bool kUsualFormats>
class Multiplier : ProductBlock<kRows> {
  using Block = ProductBlock<kRows>;
  using Block::inputs_, Block::p_, Block::shared_, Block::stage_address, Block::weights_;
  using Block::kGeometry, Block::kIsHopper, Block::kPanelBytes, Block::kStagePanels;
  static constexpr bool kSumsSpansApart = kRows <= kInvariantRows && !target().is_volta();

 public:
  using Block::Block;

  __device__ __forceinline__ void run(int warp, int lane) {
    Schedule<kRows> schedule(p_, shared_);
    for (Piece piece; uniform(schedule.next(piece));) {
      piece.make_uniform();
      compute_piece(piece, schedule, warp, lane);
    }
  }

 private:
  __device__ __forceinline__ void compute_piece(const Piece& piece, const Schedule<kRows>& schedule, int warp,
                                                int lane) {
    const bool is_dense = p_.experts.tiles == nullptr;
    const int weight_row = warp * kStripRows + lane / 4 * 2;
    const PackedSegment& weights = p_.segments[piece.segment].weights;
    float2 scales = is_dense ? load<float2>(weights.row_scales + piece.stored_band * kBandRows + weight_row) : float2{};
    float sums[kRows / 2] = {};
    with_format<kUsualFormats>(weights.format, [&](auto format) {
      constexpr WeightFormat kFormat = decltype(format)::kValue;
      if constexpr (kRows <= kInvariantRows || !kIsHopper) {
        accumulate_by_warp<kFormat>(weights, piece.end_span - piece.first_span, warp, lane, sums);
      } else {
        accumulate_by_warpgroup<kFormat>(weights, piece.end_span - piece.first_span, warp, lane, sums);
      }
    });
    settle(sums);
    if (piece.first_span > 0) return post_part(p_, warp, lane, sums);
    if (piece.end_span < weights.num_spans) add_parts(p_, piece.tile, warp, lane, sums);
    if (!is_dense) scales = load<float2>(schedule.dealt().row_scales + weight_row);
    const ResultWriter writer(p_, piece, is_dense ? nullptr : schedule.dealt().pairs, warp, lane, scales);
    if constexpr (kGeometry.stages_results()) {
      writer.write_staged(sums, shared_ + kGeometry.results_offset());
    } else {
      writer.write(sums);
    }
    if (kIsHopper && kGeometry.is_light() && p_.num_down_bands > 0 && piece.segment < kDownSegment) {
      __syncwarp();
      if (lane == 0) add_to_count(p_.experts.num_gated + piece.tile);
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
        static_assert(!kIsHopper || kRows <= 16, "these two sums must depend on every load");
        const bool signals = lane == 0 && (!kIsHopper || is_number(span_sums[0] + span_sums[kRows / 2 - 1]));
        if (chunk % kBlockChunks == kBlockChunks - 1) weights_.release(signals);
        if (chunk % kStagePanels == kStagePanels - 1) inputs_.release(signals);
      }
#pragma unroll
      for (int i = 0; kSumsSpansApart && i < kRows / 2; ++i) sums[i] += span_sums[i];
    }
  }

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
    return shared_ + p_.weights_offset + weights_.index * p_.slot_bytes + offset_bytes;
  }
};

template <int kRows, bool kUsualFormats>
__device__ __forceinline__ void run_product(const ProductParams& p, std::byte* shared, uint64_t* stamp) {
  constexpr bool kIsHopper = target().is_hopper;
  constexpr bool kNeedsMoreRegisters = kRows > 128;
  const bool is_dense = p.experts.tiles == nullptr;
  ProductLoader<kRows> loader(p, shared);
  loader.init_barriers();
  __syncthreads();
  let_next_kernel_start();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < kBandStrips) {
    if constexpr (kNeedsMoreRegisters) grow_registers<kRows <= 192 ? 192 : 208>();
    wait_for_inputs(stamp);
    Multiplier<kRows, kUsualFormats>(p, shared).run(warp, threadIdx.x % 32);
    return;
  }
  if constexpr (kNeedsMoreRegisters) shrink_registers<kRows <= 192 ? 120 : 88>();
  if (!is_dense) wait_for_inputs(nullptr);
  if (warp == kBandStrips) {
    if (!kIsHopper || threadIdx.x % 32 == 0) loader.load_weights();
  } else if (!is_dense || !kIsHopper) {
    if (is_dense) wait_for_inputs(nullptr);
    loader.gather_inputs(threadIdx.x - kFirstGatherThread, is_dense && !kIsHopper);
  } else if constexpr (kIsHopper) {
    if (threadIdx.x == kFirstGatherThread) loader.load_inputs();
  }
}

// Two light blocks fit a multiprocessor's registers; up to 16 rows, so does a small kernel's beside them.
template <int kRows, bool kUsualFormats>
__global__ void __maxnreg__(kRows > 64 || !target().has_async_copies() ? 168
                            : kRows <= 16                              ? 80
                                                                       : 96)
    product_kernel(const __grid_constant__ ProductParams p, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte product_shared[];
  const EndStamp end_stamp(stamp);
  if constexpr (ProductGeometry{kRows, target()}.exists() && (target().is_hopper || !kUsualFormats))
    run_product<kRows, kUsualFormats>(p, product_shared, stamp);
}

template <int kRows>
ProductKernel product_kernel_for(bool has_usual_formats) {
  return has_usual_formats ? product_kernel<kRows, true> : product_kernel<kRows, false>;
}

}  // namespace outrider::kernels::cuda
