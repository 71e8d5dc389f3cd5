// The phases of a chain that multiply. Warps take tasks in turn and leave each one's sums in shared memory; those are
// then added in the product kernel's order, so that both give the same bits.
#pragma once

#include "kernels/cuda/device/chain_block.cuh"
#include "kernels/cuda/device/mail.cuh"
#include "kernels/cuda/device/product_epilogue.cuh"
#include "kernels/cuda/device/warp_products.cuh"
#include "kernels/cuda/device/weight_formats.cuh"

namespace outrider::kernels::cuda {

class ChainProducts : protected ChainBlock {
 public:
  __device__ __forceinline__ explicit ChainProducts(std::byte* shared)
      : ChainBlock(shared), own_slot_(uniform(threadIdx.x / 32 / kGroupWarps)), ring_(make_ring(own_slot_)) {}

 protected:
  __device__ __forceinline__ float* residual() const { return reinterpret_cast<float*>(shared_ + kChainRecordBytes); }
  __device__ __forceinline__ __half* inputs() const { return reinterpret_cast<__half*>(shared_ + p_.work_offset); }

  template <typename Value>
  __device__ __forceinline__ Value* mail(int offset) const {
    return reinterpret_cast<Value*>(records_.mailbox + offset);
  }

  // For the slots of ChainFetcher::fetch_state. Every warp calls both, with a barrier after the first.
  __device__ __forceinline__ void wait_for_state() const { ring_.wait_filled(); }
  __device__ __forceinline__ void release_state() { ring_.release(lane() == 0, kChainGroups); }
  __device__ __forceinline__ const float4* state() const {
    const int slot = ring_.index - own_slot_;
    return reinterpret_cast<const float4*>(shared_ + records_.slot_offsets[slot < 0 ? slot + kMaxChainSlots : slot]);
  }

  // The first threads bring the inputs while the last ones prepare to finish.
  template <bool kUsual>
  __device__ __forceinline__ void multiply(int index) {
    const ChainPhase& phase = p_.phases[index];
    const BlockWork& work = records_.works[index];
    // An idle block too keeps the router's input for the experts.
    if (phase.input != nullptr) copy_inputs(phase.input, p_.segments[phase.first].product.num_inputs);
    if (work.num_strips == 0) return sync_first_threads<kChainThreads>();
    // The shared expert's gate and up must not wait: their fetching comes first, and may need the ring emptied.
    const bool is_down = phase.kind == PhaseKind::kDown;
    if (is_down || work.choice >= 0) barrier_wait(shared_address(records_.route_barriers + index - is_down), 0);
    const int finisher = kChainThreads - 1 - threadIdx.x;
    Finishing own;
    if (finisher < work.num_finishers) own = prepare_finishing(phase, work, finisher);
    if (phase.input_mail != kNoMail && phase.kind != PhaseKind::kGateUp) {
      // After a delta-net phase, the first two groups may still be storing its state.
      const bool is_by_last = p_.phases[index - 1].kind == PhaseKind::kDelta;
      const int num_warps = is_by_last ? kGroupWarps : 2 * kGroupWarps;
      const int warp = static_cast<int>(threadIdx.x / 32) - (is_by_last ? 2 * kGroupWarps : 0);
      if (warp >= 0 && warp < num_warps && work.num_spans <= 4 * num_warps) {
        receive_inputs<4>(phase, work, warp, num_warps);
      } else if (warp >= 0 && warp < num_warps) {
        receive_inputs<9>(phase, work, warp, num_warps);
      }
    }
    sync_first_threads<kChainThreads>();
#pragma unroll 1
    for (int i = 0; i < 2 && work.ranges[i].num_slots > 0; ++i) {
      const PackedSegment& weights = p_.segments[work.segment + i].product.weights;
      with_format<kUsual>(weights.format,
                          [&](auto format) { run_tasks<decltype(format)::kValue>(work, work.ranges[i], weights); });
    }
    sync_first_threads<kChainThreads>();

    const float2 result = own.segment != nullptr ? add_up(own, work, phase.spans_per_share) : float2{};
    if (is_down) {
      finish_down(phase, work, finisher, own, result);
    } else if (own.segment != nullptr) {
      const int choice = work.choice >= 0 ? work.choice : p_.routing.num_used;
      finish(phase, *own.segment, own.row, choice * phase.choice_stride, result);
    }
  }

 private:
  // What a thread needs to write one pair of rows.
  struct Finishing {
    const ProductSegment* segment = nullptr;  // null for none
    int row = 0;
    int first_sum = 0;
    int first_part_spans = 0;  // where the product kernel would end the first part of this tile
    float2 scales{};
    float2 bias{};
  };

  __device__ __forceinline__ Finishing prepare_finishing(const ChainPhase& phase, const BlockWork& work,
                                                         int finisher) const {
    const int num_pairs = work.num_strips * kStripPairs;
    const int choice = work.span_of(finisher) / kStripPairs;
    const int pair = finisher - choice * num_pairs;
    const bool is_down = phase.kind == PhaseKind::kDown;
    const bool is_shared = is_down && choice == p_.routing.num_used;
    const ChainSegment& segment = p_.segments[work.segment + is_shared];
    const PackedSegment& weights = segment.product.weights;
    const int row = work.first_strip * kStripRows + 2 * pair;
    if (row >= weights.num_rows) return {};
    const int expert =
        work.choice >= 0 || (is_down && !is_shared) ? records_.choices[max(choice, work.choice)].expert : 0;
    const int tile = segment.first_tile + row / kBandRows;
    const int share = phase.spans_per_share;
    return {&segment.product,
            row,
            choice * p_.segments[work.segment].product.weights.num_spans * num_pairs + pair,
            tile < phase.num_shared_tiles ? share - tile * weights.num_spans % share : weights.num_spans,
            __ldg(reinterpret_cast<const float2*>(weights.row_scales + expert * weights.num_bands * kBandRows + row)),
            load_bias(segment.product, expert, row)};
  }

  __device__ __forceinline__ float2* task_sums(const BlockWork& work) const {
    return reinterpret_cast<float2*>(shared_ + p_.work_offset + chain_input_bytes(work.num_spans));
  }

  __device__ __forceinline__ void copy_inputs(const __half* source, int num_values) const {
    for (int column = threadIdx.x * 8; column < round_up(num_values, kSpanColumns); column += kChainThreads * 8) {
      const bool present = column < num_values;
      vector_copy_if(true, shared_address(inputs() + column), source + (present ? column : 0), present);
    }
    wait_for_copies();
  }

  // Each of `num_warps` warps takes whole spans.
  template <int kAtOnce>
  __device__ __forceinline__ void receive_inputs(const ChainPhase& phase, const BlockWork& work, int warp,
                                                 int num_warps) const {
    const __half* values = mail<__half>(phase.input_mail);
    const int num_spans = work.num_spans;
    const int num_routed_inputs = p_.segments[work.segment].product.num_inputs;
    const int num_shared_inputs = p_.segments[work.segment + (work.ranges[1].num_slots > 0)].product.num_inputs;
#pragma unroll 1
    for (int first = warp; first < num_spans; first += kAtOnce * num_warps) {
      const auto column = [&](int i) { return (first + i * num_warps) * kSpanColumns + lane() * 8; };
      uint32_t present = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int choice = choice_of(work, first + i * num_warps);
        const int end =
            choice * phase.choice_stride + (choice == p_.routing.num_used ? num_shared_inputs : num_routed_inputs);
        present |= first + i * num_warps < num_spans && column(i) < end ? 1U << i : 0;
      }
      uint4 vectors[kAtOnce];
      receive<__half>(vectors, present, [&](int i) { return values + column(i); });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * num_warps < num_spans) store(inputs() + column(i), vectors[i]);
      }
    }
  }

  template <WeightFormat kFormat>
  __device__ __forceinline__ void run_tasks(const BlockWork& work, TaskRange range, const PackedSegment& weights) {
    constexpr int kAtOnce = tasks_at_once(kFormat);
    const uint32_t lane_inputs = shared_address(inputs()) + lane() / 8 * 16;
    float2* lane_sums = task_sums(work) + lane() / 4;
    const int warp = threadIdx.x / 32 % kGroupWarps;
    const int inverse_strips = work.inverse_strips;
#pragma unroll 1
    for (; own_slot_ < range.num_slots; own_slot_ += kChainGroups) {
      const int first = range.first + own_slot_ * kGroupWarps * kAtOnce;
      ring_.wait_filled();
      if (first + warp * kAtOnce < range.end) {
        const std::byte* slot = shared_ + records_.slot_offsets[ring_.index];
        int tasks[kAtOnce];  // a last one without a partner is done twice
        const std::byte* strips[kAtOnce];
        uint32_t task_inputs[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          tasks[i] = min(first + warp * kAtOnce + i, range.end - 1);
          strips[i] = slot + (tasks[i] - first) * strip_bytes_of<kFormat>(weights);
          task_inputs[i] = lane_inputs + chain_input_bytes(tasks[i] * inverse_strips >> BlockWork::kInverseBits);
        }
        float sums[kAtOnce][4] = {};
        multiply_spans<kFormat>(weights, strips, task_inputs, sums);
        // These stores wait for every load of the slot, so the release cannot overtake one.
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (lane() % 4 == 0) lane_sums[tasks[i] * kStripPairs] = {sums[i][0], sums[i][2]};
        }
      }
      ring_.release(lane() == 0, kChainGroups);
    }
    own_slot_ -= range.num_slots;
  }

  // All eight columns of the tensor cores' input are the one row.
  template <WeightFormat kFormat, int kTasks>
  __device__ __forceinline__ static void multiply_spans(const PackedSegment& weights,
                                                        const std::byte* (&strips)[kTasks],
                                                        const uint32_t (&inputs)[kTasks], float (&sums)[kTasks][4]) {
    constexpr int kBlockChunks = block_columns(kFormat) / kChunkColumns;
    typename Strip<kFormat>::Header headers[kTasks];
#pragma unroll
    for (int chunk = 0; chunk < kSpanColumns / kChunkColumns; ++chunk) {
      typename Strip<kFormat>::Chunk loaded[kTasks];
      uint32_t values[kTasks][2][4];
#pragma unroll
      for (int task = 0; task < kTasks; ++task) {
        const std::byte* strip =
            strips[task] + chunk / kBlockChunks * kGroupWarps * kTasks * strip_bytes_of<kFormat>(weights);
        if (chunk % kBlockChunks == 0) headers[task] = Strip<kFormat>::load_header(strip, lane(), weights);
        loaded[task] = Strip<kFormat>::load_chunk(strip, chunk % kBlockChunks, lane());
#pragma unroll
        for (int half = 0; half < 2; ++half)
          load_blocks(values[task][half], inputs[task] + (chunk * 2 + half) * kChunkColumns);
      }
#pragma unroll
      for (int i = 0; i < kChunkSteps * kTasks; ++i) {
        const int step = i / kTasks;
        const int task = i % kTasks;
        StepOperands operands;
        Strip<kFormat>::unpack(headers[task], loaded[task], chunk % kBlockChunks, step, operands);
        const uint32_t* pair = values[task][step / 2] + step % 2 * 2;
        warp_multiply(sums[task], operands, pair[0], pair[1]);
      }
    }
  }

  __device__ __forceinline__ float2 add_up(const Finishing& own, const BlockWork& work, int part_spans) const {
    constexpr int kAtOnce = 8;
    const int stride = work.num_strips * kStripPairs;
    const int num_spans = own.segment->weights.num_spans;
    const float2* sums = task_sums(work) + own.first_sum;
    float2 total{};
    float2 part{};
    int part_end = own.first_part_spans;
#pragma unroll 1
    for (int first = 0; first < num_spans; first += kAtOnce) {
      float2 spans[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) spans[i] = first + i < num_spans ? sums[(first + i) * stride] : float2{};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool starts_part = first + i == part_end;
        total = starts_part ? float2{total.x + part.x, total.y + part.y} : total;
        part = starts_part ? spans[i] : float2{part.x + spans[i].x, part.y + spans[i].y};
        part_end += starts_part ? part_spans : 0;
      }
    }
    return {fmaf(total.x + part.x, own.scales.x, own.bias.x), fmaf(total.y + part.y, own.scales.y, own.bias.y)};
  }

  __device__ __forceinline__ void finish(const ChainPhase& phase, const ProductSegment& segment, int row,
                                         int mail_offset, float2 result) const {
    const bool has_second = row + 1 < segment.weights.num_rows;
    const int column = segment.first_output + row;
    if (phase.adds_residual) result = {residual()[column] + result.x, residual()[column + 1] + result.y};
    if (phase.output_mail != kNoMail) {
      __half* halves = mail<__half>(phase.output_mail);
      float* floats = mail<float>(phase.output_mail);
      if (segment.epilogue == Epilogue::kGatePairs) {
        post(halves + mail_offset + row / 2, to_half(Gating(segment.activation)(result.x, result.y)));
      } else if (segment.epilogue == Epilogue::kStoreHalf) {
        post(halves + column, to_half(result.x));
        if (has_second) post(halves + column + 1, to_half(result.y));
      } else {
        post(floats + column, __float_as_uint(result.x));
        if (has_second) post(floats + column + 1, __float_as_uint(result.y));
      }
    }
    if (phase.output == nullptr) return;
    with_writer(segment, row, phase.output, 0, [&](auto* output, auto write) { write(output, result.x, result.y); });
  }

  // Weighs the choices' outputs as the norm kernel does.
  __device__ __forceinline__ void finish_down(const ChainPhase& phase, const BlockWork& work, int finisher,
                                              const Finishing& own, float2 result) const {
    constexpr int kAtOnce = 9;
    const int num_pairs = work.num_strips * kStripPairs;
    auto* outputs = reinterpret_cast<uint32_t*>(task_sums(work) + work.num_spans * num_pairs) + finisher;
    *outputs = pack_halves(result.x, result.y);
    sync_first_threads<kChainThreads>();
    if (own.segment == nullptr || finisher >= num_pairs) return;
    const int row = own.row;
    const int num_choices = p_.routing.pairs_per_row;
    float2 total = phase.adds_residual ? load<float2>(residual() + row) : float2{};
#pragma unroll 1
    for (int first = 0; first < num_choices; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int choice = min(first + i, num_choices - 1);
        const float weight = first + i < num_choices ? records_.choices[choice].weight : 0;
        const float2 values = unpack_halves(outputs[choice * num_pairs]);
        total = {fmaf(weight, values.x, total.x), fmaf(weight, values.y, total.y)};
      }
    }
    if (phase.output_mail != kNoMail) {
      post(mail<float>(phase.output_mail) + row, __float_as_uint(total.x));
      post(mail<float>(phase.output_mail) + row + 1, __float_as_uint(total.y));
    }
    if (phase.output != nullptr) store(static_cast<float*>(phase.output) + row, total);
  }

  int own_slot_;  // the group's next, counted from the first of the range at hand
  Ring ring_;
};

}  // namespace outrider::kernels::cuda
