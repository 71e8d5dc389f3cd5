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
  __device__ __forceinline__ explicit ChainProducts(std::byte* shared) : ChainBlock(shared), ring_(make_ring()) {}

 protected:
  __device__ __forceinline__ float* residual() const { return reinterpret_cast<float*>(shared_ + kChainRecordBytes); }
  __device__ __forceinline__ __half* inputs() const { return reinterpret_cast<__half*>(shared_ + p_.work_offset); }

  template <typename Value>
  __device__ __forceinline__ Value* mail(int offset) const {
    return reinterpret_cast<Value*>(records_.mailbox + offset);
  }

  __device__ __forceinline__ void multiply(int index) {
    const ChainPhase& phase = p_.phases[index];
    const BlockWork& work = records_.works[index];
    // An idle block keeps the router's input for the experts.
    if (phase.input != nullptr) copy_inputs(phase.input, p_.segments[phase.first].product.num_inputs);
    if (work.num_strips == 0) return;

    // A thread finishes one pair of rows of one choice.
    const int num_pairs = work.num_strips * kStripPairs;
    const bool is_down = phase.kind == PhaseKind::kDown;
    const int num_choices = is_down ? p_.routing.pairs_per_row : 1;
    const int own_choice =
        min(static_cast<int>(threadIdx.x * work.inverse_strips >> BlockWork::kInverseBits) / kStripPairs, num_choices);
    const int own_pair = own_choice == num_choices ? 0 : threadIdx.x - own_choice * num_pairs;
    const int first_span =
        own_choice == num_choices ? 0 : own_choice * p_.segments[work.segment].product.weights.num_spans;
    const SpanSource own = locate(work, first_span);
    const ProductSegment& segment = own.segment->product;
    const int row = work.first_strip * kStripRows + 2 * own_pair;
    const bool finishes = own_choice < num_choices && row < segment.weights.num_rows;
    // Where the product kernel would end the first part of this tile.
    const int num_spans = segment.weights.num_spans;
    const int tile = own.segment->first_tile + row / kBandRows;
    int end =
        tile < phase.num_shared_tiles ? phase.spans_per_share - tile * num_spans % phase.spans_per_share : num_spans;

    if (phase.input_mail != kNoMail && phase.kind != PhaseKind::kGateUp) receive_inputs(phase, work);
    ring_.wait_filled();  // and so the experts are chosen
    const int expert = expert_of(own.choice);
    const float* row_scales = segment.weights.row_scales + expert * segment.weights.num_bands * kBandRows + row;
    const float2 scales = finishes ? __ldg(reinterpret_cast<const float2*>(row_scales)) : float2{};
    const float2 bias = finishes ? load_bias(segment, expert, row) : float2{};
    sync_first_threads<kChainThreads>();
    run_tasks(work);
    sync_first_threads<kChainThreads>();

    float2 total{};
    for (int first = 0; finishes && first < num_spans; first = end, end += phase.spans_per_share) {
      const float2 part = sum(work, own_pair, first_span + first, first_span + min(end, num_spans));
      total = {total.x + part.x, total.y + part.y};
    }
    const float2 result{fmaf(total.x, scales.x, bias.x), fmaf(total.y, scales.y, bias.y)};
    if (is_down) {
      finish_down(phase, work, row, finishes && own_choice == 0, result);
    } else if (finishes) {
      const int choice = work.choice >= 0 ? work.choice : p_.routing.num_used;
      finish(phase, segment, row, phase.kind == PhaseKind::kGateUp ? choice * phase.input_stride : 0, result);
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }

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

  __device__ __forceinline__ void receive_inputs(const ChainPhase& phase, const BlockWork& work) const {
    constexpr int kAtOnce = 3;
    constexpr int kSpanVectors = kSpanColumns / 8;
    const int num_vectors = work.num_spans * kSpanVectors;
#pragma unroll 1
    for (int first = threadIdx.x; first < num_vectors; first += kAtOnce * kChainThreads) {
      const __half* addresses[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int vector = first + i * kChainThreads;
        if (vector >= num_vectors) break;
        const auto [segment, choice, span] = locate(work, vector / kSpanVectors);
        const int column = span * kSpanColumns + lane() * 8;
        const int offset = (choice >= 0 ? choice : p_.routing.num_used) * phase.input_stride + column;
        if (column < segment->product.num_inputs) addresses[i] = mail<__half>(phase.input_mail) + offset;
      }
      uint4 vectors[kAtOnce];
      receive<__half>(vectors, [&](int i) { return addresses[i]; });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kChainThreads < num_vectors) store(inputs() + (first + i * kChainThreads) * 8, vectors[i]);
      }
    }
  }

  // Every warp passes every slot, so none can mistake one filling of it for another.
  __device__ __forceinline__ void run_tasks(const BlockWork& shared_work) {
    const BlockWork work = shared_work;
    const std::byte* slots = shared_ + p_.slots_offset;
    const uint32_t lane_inputs = shared_address(inputs()) + lane() / 8 * 16;
    float2* sums_of_lane = task_sums(work) + lane() / 4;
    const PackedSegment* routed = &p_.segments[work.segment].product.weights;
    const int first_shared_span = work.inverse_spans == 0 ? work.num_spans : p_.routing.num_used * routed->num_spans;
    int task = uniform(threadIdx.x / 32);
#pragma unroll 1
    for (int first = 0; first < work.num_tasks(); first += work.slot_tasks) {
      ring_.wait_filled();
      if (task < min(first + work.slot_tasks, work.num_tasks())) {
        const int span = work.span_of(task);
        const PackedSegment& weights = p_.segments[work.segment + (span >= first_shared_span)].product.weights;
        const std::byte* strips = slots + ring_.index * kChainSlotBytes + (task - first) * work.task_bytes;
        float sums[4] = {};
        with_format(weights.format, [&](auto format) {
          multiply_span<decltype(format)::kValue>(weights, strips, lane_inputs + chain_input_bytes(span), sums);
        });
        // This store waits for every load of the slot, so the release cannot overtake one.
        if (lane() % 4 == 0) sums_of_lane[task * kStripPairs] = {sums[0], sums[2]};
        task += kChainWarps;
      }
      ring_.release(lane());
    }
  }

  // All eight columns of the tensor cores' input are the one row.
  template <WeightFormat kFormat>
  __device__ __forceinline__ static void multiply_span(const PackedSegment& weights, const std::byte* strips,
                                                       uint32_t inputs, float (&sums)[4]) {
    constexpr int kBlockChunks = block_columns(kFormat) / kChunkColumns;
    typename Strip<kFormat>::Header header;
#pragma unroll
    for (int chunk = 0; chunk < kSpanColumns / kChunkColumns; ++chunk) {
      const std::byte* strip = strips + chunk / kBlockChunks * strip_bytes_of<kFormat>(weights);
      if (chunk % kBlockChunks == 0) header = Strip<kFormat>::load_header(strip, lane(), weights);
      const auto loaded = Strip<kFormat>::load_chunk(strip, chunk % kBlockChunks, lane());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t values[4];
        load_blocks(values, inputs + (chunk * 2 + half) * kChunkColumns);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          StepOperands operands;
          Strip<kFormat>::unpack(header, loaded, chunk % kBlockChunks, 2 * half + i, operands);
          warp_multiply(sums, operands, values[2 * i], values[2 * i + 1]);
        }
      }
    }
  }

  // Over spans [first, end), for a pair that counts through the block's strips.
  __device__ __forceinline__ float2 sum(const BlockWork& work, int pair, int first, int end) const {
    constexpr int kAtOnce = 8;
    const int stride = work.num_strips * kStripPairs;
    const float2* sums = task_sums(work) + pair;
    float2 total{};
#pragma unroll 1
    for (int span = first; span < end; span += kAtOnce) {
      float2 parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) parts[i] = span + i < end ? sums[(span + i) * stride] : float2{};
#pragma unroll
      for (const float2 part : parts) total = {total.x + part.x, total.y + part.y};
    }
    return total;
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
  __device__ __forceinline__ void finish_down(const ChainPhase& phase, const BlockWork& work, int row, bool finishes,
                                              float2 result) const {
    constexpr int kAtOnce = 9;
    auto* outputs = reinterpret_cast<uint32_t*>(task_sums(work) + work.num_tasks() * kStripPairs) + threadIdx.x;
    *outputs = pack_halves(result.x, result.y);
    sync_first_threads<kChainThreads>();
    if (!finishes) return;
    const int num_choices = p_.routing.pairs_per_row;
    float2 total = phase.adds_residual ? load<float2>(residual() + row) : float2{};
#pragma unroll 1
    for (int first = 0; first < num_choices; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int choice = min(first + i, num_choices - 1);
        const float weight = first + i < num_choices ? records_.choices[choice].weight : 0;
        const float2 values = unpack_halves(outputs[choice * work.num_strips * kStripPairs]);
        total = {fmaf(weight, values.x, total.x), fmaf(weight, values.y, total.y)};
      }
    }
    if (phase.output_mail != kNoMail) {
      post(mail<float>(phase.output_mail) + row, __float_as_uint(total.x));
      post(mail<float>(phase.output_mail) + row + 1, __float_as_uint(total.y));
    }
    if (phase.output != nullptr) store(static_cast<float*>(phase.output) + row, total);
  }

  Ring ring_;
};

}  // namespace outrider::kernels::cuda
