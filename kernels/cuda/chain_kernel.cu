// The kernel that runs a chain; chain.h says what for. Its blocks wait for one another, so each needs a multiprocessor.
#include "kernels/cuda/device/chain_fetcher.cuh"
#include "kernels/cuda/device/chain_products.cuh"
#include "kernels/cuda/device/delta_decode.cuh"
#include "kernels/cuda/device/norm.cuh"

namespace outrider::kernels::cuda {
namespace {

#if OUTRIDER_HOPPER

static_assert(sizeof(DeltaToken) <= kChainDeltaRowOffset && sizeof(DeltaShared::accepted) <= kMinChainDeltaBytes);

// The computing warps.
class ChainRunner : ChainProducts {
 public:
  using ChainProducts::ChainProducts;

  template <bool kUsualFormats>
  __device__ __forceinline__ void run(uint64_t* stamp) {
    wait_for_inputs(stamp);
    for (int column = threadIdx.x * 4; column < p_.width; column += kChainThreads * 4) {
      vector_copy(shared_address(residual() + column), p_.residual + column);
    }
    for (int i = blockIdx.x * kChainThreads + threadIdx.x; i < kMailboxBytes / 16; i += gridDim.x * kChainThreads) {
      reinterpret_cast<uint4*>(records_.next_mailbox)[i] = {};
    }
#pragma unroll 1
    for (int index = 0; index < p_.num_phases; ++index) {
      const ChainPhase& phase = p_.phases[index];
      if (index > 0 && stamp != nullptr && (threadIdx.x | blockIdx.x) == 0)
        stamp[index * kStampWords] = now_in_nanoseconds();
      if (phase.kind == PhaseKind::kNorm) {
        if (threadIdx.x < kNormThreads && p_.width <= 2 * kNormThreads * 4) {
          norm<2>(phase);
        } else if (threadIdx.x < kNormThreads) {
          norm<kMaxChainWidth / kNormThreads / 4>(phase);
        }
      } else if (phase.kind == PhaseKind::kDelta) {
        delta(phase);
      } else {
        if (phase.kind == PhaseKind::kGuess) {
          if (records_.works[index].num_strips == 0) continue;
          norm_for_guess(p_.norms[phase.guess_norm]);
        }
        multiply<kUsualFormats>(index);
      }
      if (index == 0) wait_for_copies();
      if (index == 0 || needs_barrier_after(index)) sync_first_threads<kChainThreads>();
      // The block that is the last to have its copy of the residual is free to overwrite the original.
      if (index == 0 && threadIdx.x == 0) {
        records_.writes_stream = count_arrival(p_.counters + 1, gridDim.x - 1) == gridDim.x - 1;
      }
    }
  }

 private:
  // Only a product's mail could overwrite the work area while the product before still reads it. A norm writes once
  // all results have come, the others begin with a barrier, and a delta-net phase keeps clear of the next one's inputs.
  __device__ __forceinline__ bool needs_barrier_after(int index) const {
    if (index + 1 == p_.num_phases || p_.phases[index].num_segments == 0) return false;
    const PhaseKind next = p_.phases[index + 1].kind;
    return next == PhaseKind::kProduct || next == PhaseKind::kDown;
  }

  template <int kVectors>
  __device__ __forceinline__ void norm(const ChainPhase& phase) const {
    using Row = RowShare<kVectors>;
    const Stream& stream = p_.norms[phase.first];
    const int width = p_.width;
    const Row weights = Row::read(stream.norm_weight, width);
    Row row;
    if (phase.input_mail == kNoMail) {
      row = Row::read(p_.residual, width);
    } else {
      const float scale = phase.has_branch && stream.scale != nullptr ? *stream.scale : 1;
      const Row branch_weights = Row::read(stream.branch_norm, phase.has_branch && stream.branch_norm ? width : 0);
      const Row received = receive_row<kVectors>(mail<float>(phase.input_mail));
      row = Row::read(residual(), phase.adds_residual ? width : 0);
      if (phase.has_branch) {
        row.add_branch(received, stream, branch_weights, scale, width, records_.norm_scratch[0]);
      } else {
        row.add_branch(received, {}, {}, 1, width, nullptr);
      }
      row.write(residual(), width);
    }
    Row normed = row;
    normed.normalize(weights, width, stream.epsilon, records_.norm_scratch[1]);
    normed.write_halves(inputs(), round_up(width, kSpanColumns));
    const bool is_first = phase.input_mail == kNoMail;
    if (is_first ? blockIdx.x != 0 : !records_.writes_stream) return;
    if (!is_first && stream.residual != nullptr) row.write(stream.residual, width);
    row.write_tap(stream, 0, width);
    if (stream.normed.data != nullptr) normed.write_halves(static_cast<__half*>(stream.normed.data), width);
  }

  // The residual has not changed since the last norm, so that one's sums of squares serve.
  __device__ __forceinline__ void norm_for_guess(const Stream& stream) const {
    const float scale = norm_scale(records_.norm_scratch[1], p_.width, stream.epsilon);
    for (int column = threadIdx.x * 8; column < p_.width; column += kChainThreads * 8) {
      float4 weights[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[i] = load<float4>(stream.norm_weight + column + 4 * i);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto v = load<float4>(residual() + column + 4 * i);
        const float4 w = weights[i];
        store(inputs() + column + 4 * i, uint2{pack_halves(v.x * scale * w.x, v.y * scale * w.y),
                                               pack_halves(v.z * scale * w.z, v.w * scale * w.w)});
      }
    }
  }

  template <int kVectors>
  __device__ __forceinline__ RowShare<kVectors> receive_row(const float* values) const {
    RowShare<kVectors> row;
    uint4 vectors[kVectors];
    const uint32_t present = (1U << ceil_div(max(p_.width - row.column(0), 0), kNormThreads * 4)) - 1;
    receive<float>(vectors, present, [&](int i) { return values + row.column(i); });
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 v = vectors[i];
      row.vectors[i] = {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
    }
    return row;
  }

  // The head's inputs go to their places in a row in shared memory, and its output comes from there.
  __device__ __forceinline__ void delta(const ChainPhase& phase) {
    DeltaNetOp op = p_.deltas[phase.first];
    const bool has_head = blockIdx.x < op.shape.num_value_heads;
    if (has_head) wait_for_state();
    sync_first_threads<kChainThreads>();
    if (!has_head) return;
    const auto leave_slots = [&] {
      fence_async_shared();
      sync_first_threads<kChainThreads>();
      release_state();
    };
    if (threadIdx.x >= kDeltaThreads) return leave_slots();

    std::byte* area = reinterpret_cast<std::byte*>(inputs()) + chain_delta_offset(op.shape);
    auto* row = reinterpret_cast<__half*>(area + kChainDeltaRowOffset);
    op.input.data = op.output.data = row;
    const RunPlan run{.num_rows = 1,
                      .first_position = records_.run.first_position,
                      .slot = records_.run.slot,
                      .num_accepted_drafts = records_.run.num_accepted_drafts};
    const DeltaHead head(op, run, blockIdx.x);
    DeltaMatrix matrix;
    head.read_matrix(matrix, [vectors = state() + held_share()](int i) { return vectors[i]; });
    const auto await_inputs = [&] {
      receive_head(op.shape, head, mail<__half>(phase.input_mail), row);
      leave_slots();
    };
    decode_head<1>(op, run, head, matrix, *reinterpret_cast<DeltaShared*>(area), await_inputs, [&] {
      if (threadIdx.x < 32) send_head(phase, row);
      sync_first_threads<kDeltaThreads>();  // or the state's stores would be ahead of the mail
    });
  }

  __device__ __forceinline__ void send_head(const ChainPhase& phase, const __half* row) const {
    const int column = blockIdx.x * kDeltaHead + threadIdx.x * 4;
    const auto output = load<uint2>(row + column);
    if (phase.output_mail != kNoMail) {
      post(mail<__half>(phase.output_mail) + column, output.x);
      post(mail<__half>(phase.output_mail) + column + 2, output.y);
    }
    if (phase.output != nullptr) store(static_cast<__half*>(phase.output) + column, output);
  }

  __device__ __forceinline__ static void receive_head(const DeltaNetShape& shape, const DeltaHead& head,
                                                      const __half* values, __half* row) {
    constexpr int kVectors = (kHeadChannels + kDeltaHead) / 8;  // with z
    const int own = threadIdx.x * 8;
    if (threadIdx.x < kVectors) {
      const int column = own < kHeadChannels ? head.channel(own)
                                             : shape.conv_channels() + blockIdx.x * kDeltaHead + own - kHeadChannels;
      uint4 vectors[1];
      receive<__half>(vectors, 1, [&](int) { return values + column; });
      store(row + column, vectors[0]);
    } else if (const int gate = threadIdx.x - kVectors; gate < 2) {
      const int column = shape.conv_channels() + shape.output_width() + gate * shape.num_value_heads + blockIdx.x;
      uint16_t bits = 0;
      for (Patience patience; bits == 0; patience.spend())
        bits = peek_word(values + column / 2 * 2) >> (column % 2 * 16);
      row[column] = __ushort_as_half(~bits);
    }
  }
};

// The parameters go to shared memory, since a miss in the constant cache would hold up a phase.
__device__ __forceinline__ void set_up(const ChainParams& params, std::byte* shared) {
  auto& records = *reinterpret_cast<ChainRecords*>(shared);
  const auto* source = reinterpret_cast<const uint4*>(&params);
  asm volatile("" : "+l"(source));  // hides their address space, whose loads take one lane at a time
  for (int i = threadIdx.x; i < sizeof(params) / 16; i += blockDim.x) reinterpret_cast<uint4*>(shared)[i] = source[i];
  if (threadIdx.x == kChainThreads) {
    const uint32_t turn = atomicInc(params.counters, 2 * gridDim.x - 1) / gridDim.x;
    records.run = *params.run;
    records.mailbox = params.mailboxes + turn * kMailboxBytes;
    records.next_mailbox = params.mailboxes + (1 - turn) * kMailboxBytes;
  }
  __syncthreads();
  let_next_kernel_start();
  if (threadIdx.x < records.params.num_phases && records.params.phases[threadIdx.x].num_segments > 0) {
    records.works[threadIdx.x] = ChainBlock(shared).plan_work(records.params.phases[threadIdx.x]);
  } else if (const int slot = threadIdx.x - 64; slot >= 0 && slot < kMaxChainSlots) {
    barrier_init(shared_address(records.slot_barriers + 2 * slot), 1);
    barrier_init(shared_address(records.slot_barriers + 2 * slot + 1), kGroupWarps);
    fence_async_shared();
  } else if (const int phase = threadIdx.x - 96; phase >= 0 && phase < kMaxChainPhases) {
    barrier_init(shared_address(records.route_barriers + phase), 1);
  }
  __syncthreads();
}

#endif

template <bool kUsualFormats>
__global__ void __launch_bounds__(kChainThreads + 32, 1)
    run_chain(const __grid_constant__ ChainParams params, uint64_t* stamp) {
#if OUTRIDER_HOPPER
  extern __shared__ __align__(128) std::byte chain_shared[];
  const EndStamp end_stamp(stamp == nullptr ? nullptr : stamp + (params.num_phases - 1) * kStampWords);
  set_up(params, chain_shared);
  if (threadIdx.x < kChainThreads) {
    ChainRunner(chain_shared).run<kUsualFormats>(stamp);
  } else {
    ChainFetcher(chain_shared).run();
  }
#endif
}

}  // namespace

ChainKernel chain_kernel(bool has_usual_formats) { return has_usual_formats ? run_chain<true> : run_chain<false>; }

}  // namespace outrider::kernels::cuda
