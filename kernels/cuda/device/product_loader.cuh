// The warps of a product's block that fill its rings: one with weights, and those after it with inputs.
#pragma once

#include "kernels/cuda/device/product_schedule.cuh"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/device/warp_products.cuh"

namespace outrider::kernels::cuda {

inline constexpr int kFirstGatherThread = (kBandStrips + 1) * 32;

// A warp's view of its block's shared memory.
template <int kRows>
class ProductBlock {
 public:
  __device__ __forceinline__ ProductBlock(const ProductParams& p, std::byte* shared)
      : p_(p),
        shared_(shared),
        weights_{shared_address(shared) + kBarriersOffset, p.num_slots},
        inputs_{weights_.barriers + kMaxWeightSlots * 16, kGeometry.num_stages()} {}

 protected:
  static constexpr ProductGeometry kGeometry{kRows, target()};
  static constexpr bool kIsHopper = target().is_hopper;
  static constexpr int kStagePanels = kGeometry.stage_panels();
  static constexpr int kPanelBytes = kGeometry.panel_bytes();
  static constexpr int kStageBytes = kGeometry.stage_bytes();
  static constexpr int kBarriersOffset = kGeometry.barriers_offset();

  __device__ __forceinline__ uint32_t stage_address() const {
    return shared_address(shared_) + inputs_.index * kStageBytes;
  }

  const ProductParams& p_;
  std::byte* shared_;
  Ring weights_;
  Ring inputs_;
};

template <int kRows>
class ProductLoader : ProductBlock<kRows> {
  using Block = ProductBlock<kRows>;
  using Block::inputs_, Block::p_, Block::shared_, Block::stage_address, Block::weights_;
  using Block::kGeometry, Block::kIsHopper, Block::kPanelBytes, Block::kStageBytes, Block::kStagePanels;
  static constexpr int kGatherThreads = kGeometry.num_threads() - kFirstGatherThread;
  static constexpr int kStageColumns = kStagePanels * kPanelColumns;

 public:
  using Block::Block;

  // By the whole block.
  __device__ __forceinline__ void init_barriers() const {
    const bool is_dense = p_.experts.tiles == nullptr;
    if (threadIdx.x < kMaxWeightSlots + kMaxInputStages + kNumDealtPieces) {
      const uint32_t filled = weights_.barriers + threadIdx.x * 16;
      const bool is_of_pieces = threadIdx.x >= kMaxWeightSlots + kMaxInputStages;
      const bool is_of_loader = threadIdx.x < kMaxWeightSlots || is_of_pieces;
      const int num_copying_warps = is_of_loader ? 1 : kGatherThreads / 32;
      barrier_init(filled, kIsHopper && (is_dense || is_of_loader) ? 1 : num_copying_warps * kCopyArrivalsPerWarp);
      barrier_init(filled + 8, kBandStrips + (is_of_pieces ? kGatherThreads / 32 : 0));
      fence_async_shared();
    }
  }

  __device__ __forceinline__ void load_weights() {
    if (p_.experts.tiles == nullptr) {
      Schedule<kRows> schedule(p_, shared_);
      for (Piece piece; schedule.next_of_dense(piece);) stream(piece, nullptr);
    } else {
      ExpertSchedule schedule(p_);
      for (DealtPieces<kRows> pieces{shared_};; ++pieces.count) {
        const Piece piece = schedule.next();
        deal(piece, pieces);
        if (piece.num_rows == 0) break;
        stream(piece, &pieces.current());
      }
    }
    if constexpr (!kIsHopper) wait_for_copies();
  }

  __device__ __forceinline__ void load_inputs() {
    prefetch_tensor_map(&p_.input_map);
    Schedule<kRows> schedule(p_, shared_);
    Piece piece;
    bool more = schedule.next_of_dense(piece);
    wait_for_inputs(nullptr);
    for (; more; more = schedule.next_of_dense(piece)) {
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
    Schedule<kRows> schedule(p_, shared_);
    for (Piece piece; schedule.next(piece);) {
      int input_rows[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int row = first_row + i * kRowsAtOnce;
        input_rows[i] = row >= piece.num_rows ? -1
                        : is_dense            ? piece.first_row + row
                                              : schedule.dealt().input_rows[row];
      }
      const int num_inputs = p_.segments[piece.segment].num_inputs;
      const bool is_down = kIsHopper && piece.segment >= kDownSegment;
      const __half* input = is_down ? static_cast<const __half*>(p_.output) : p_.input;
      const int row_bytes = is_down ? p_.output_stride * sizeof(__half) : p_.input_row_bytes;
      if (is_down) {
        wait_for_count(p_.experts.num_gated + piece.tile,
                       p_.segments[piece.segment - kDownSegment].weights.num_bands * kBandStrips);
      }
#pragma unroll 1
      for (int column = piece.first_span * kSpanColumns + vector * 8; column < piece.end_span * kSpanColumns;
           column += kStageColumns) {
        const bool present = column < num_inputs;
        const auto* source = reinterpret_cast<const std::byte*>(input + (present ? column : 0));
        const uint32_t panel = stage_address() + vector / 8 * kPanelBytes;
        inputs_.wait_emptied();
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
          vector_copy_if(input_rows[i] >= 0, panel + panel_offset(first_row + i * kRowsAtOnce, vector % 8),
                         source + int64_t{input_rows[i]} * row_bytes, present);
        }
        barrier_arrive_after_copies(inputs_.filled());
        inputs_.advance();
      }
    }
    wait_for_copies();
  }

 private:
  // The loader's copies. Those that share a barrier are announced together, and then ended together.
  __device__ __forceinline__ static void announce_copies(uint32_t barrier, int num_bytes) {
    if constexpr (kIsHopper) barrier_expect(barrier, num_bytes);
  }
  __device__ __forceinline__ static void copy(const void* destination, const void* source, int num_bytes,
                                              uint32_t barrier, uint64_t policy) {
    if constexpr (kIsHopper) {
      bulk_copy(shared_address(destination), source, num_bytes, barrier, policy);
    } else {
      copy_together<32, 12>(shared_address(destination), source, num_bytes, threadIdx.x % 32);
    }
  }
  __device__ __forceinline__ static void end_copies(uint32_t barrier) {
    if constexpr (!kIsHopper) barrier_arrive_after_copies(barrier);
  }

  __device__ __forceinline__ void deal(const Piece& piece, const DealtPieces<kRows>& pieces) const {
    const Ring ring = pieces.ring();
    DealtPiece<kRows>& dealt = pieces.current();
    const int num_bytes = round_up(piece.num_rows, 4) * sizeof(int);
    ring.wait_emptied();
    dealt.piece = piece;
    if constexpr (!kIsHopper) __threadfence_block();
    announce_copies(ring.filled(), 2 * num_bytes);
    const int* input_rows = piece.segment >= kDownSegment ? p_.experts.pairs : p_.input_rows;
#pragma unroll 1
    for (int i = 0; i < 2 && num_bytes > 0; ++i) {
      copy(i == 0 ? dealt.input_rows : dealt.pairs, (i == 0 ? input_rows : p_.experts.pairs) + piece.first_row,
           num_bytes, ring.filled(), kIsHopper ? cache_policy(/*read_once=*/false) : 0);
    }
    end_copies(ring.filled());
  }

  // `dealt` is null for a dense product.
  __device__ __forceinline__ void stream(const Piece& piece, DealtPiece<kRows>* dealt) {
    const uint64_t policy = kIsHopper ? cache_policy(/*read_once=*/p_.num_row_tiles <= 1) : 0;
    const PackedSegment& weights = p_.segments[piece.segment].weights;
    const int num_bytes = block_bytes(weights.format);
    const std::byte* source = weights.block(piece.stored_band, piece.first_span * span_blocks(weights.format));
    int scale_bytes = dealt != nullptr ? sizeof(dealt->row_scales) : 0;
#pragma unroll 1
    for (int left = (piece.end_span - piece.first_span) * span_blocks(weights.format); left > 0; --left) {
      if (!target().has_async_copies() && left > 1) prefetch_together(source + num_bytes, num_bytes, threadIdx.x % 32);
      weights_.wait_emptied();
      announce_copies(weights_.filled(), num_bytes + scale_bytes);
      copy(shared_ + p_.weights_offset + weights_.index * p_.slot_bytes, source, num_bytes, weights_.filled(), policy);
      if (scale_bytes > 0) {
        copy(dealt->row_scales, weights.row_scales + piece.stored_band * kBandRows, scale_bytes, weights_.filled(),
             policy);
      }
      end_copies(weights_.filled());
      weights_.advance();
      source += num_bytes;
      scale_bytes = 0;
    }
  }
};

}  // namespace outrider::kernels::cuda
