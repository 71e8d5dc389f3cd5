// Which pieces of a product a block computes. For a dense one, each warp works the list out by itself. For experts, the
// warp that loads the weights does, and deals the pieces to the others with all that they would have to look up.
#pragma once

#include <initializer_list>

#include "kernels/cuda/device/math.cuh"
#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/product_params.h"
#include "kernels/cuda/runtime.h"

namespace outrider::kernels::cuda {

// Spans [first_span, end_span) of one tile.
struct Piece {
  int tile;  // for experts, an index into ExpertWork::tiles
  int segment;
  int band;         // within the expert
  int stored_band;  // counted through all experts
  int first_row;    // for experts, an index into ExpertWork::pairs
  int num_rows;
  int first_span;
  int end_span;

  __device__ __forceinline__ void make_uniform() {
    for (int* field : {&tile, &segment, &band, &stored_band, &first_row, &num_rows, &first_span, &end_span}) {
      *field = uniform(*field);
    }
  }
};

template <int kRows>
struct alignas(16) DealtPiece {
  float row_scales[kBandRows];  // these come with the piece's first weights
  int pairs[kRows];
  int input_rows[kRows];
  Piece piece;  // one without rows ends the list
};

// The ring of them in shared memory.
template <int kRows>
struct DealtPieces {
  static_assert(sizeof(DealtPiece<kRows>) == ProductGeometry{kRows}.dealt_piece_bytes());

  static constexpr int kBarriersOffset = ProductGeometry{kRows, target()}.barriers_offset();

  std::byte* shared;
  int count = 0;  // of those that this side is done with

  __device__ __forceinline__ DealtPiece<kRows>& current() const {
    return reinterpret_cast<DealtPiece<kRows>*>(shared + kBarriersOffset +
                                                kProductBarrierBytes)[count & (kNumDealtPieces - 1)];
  }
  __device__ __forceinline__ Ring ring() const {
    return {shared_address(shared) + kBarriersOffset + (kMaxWeightSlots + kMaxInputStages) * 16, kNumDealtPieces,
            count & (kNumDealtPieces - 1), static_cast<uint32_t>(count) / kNumDealtPieces % 2};
  }
};

// The tiles of an expert product that fall to a block: first its gates and ups, and then its downs. Blocks take them in
// turn, but those that the last round of gates and ups leaves out first take some downs, whose inputs are ready by
// then.
class ExpertSchedule {
 public:
  // It reads the router's output.
  __device__ __forceinline__ explicit ExpertSchedule(const ProductParams& p)
      : p_(p),
        first_tile_(p.experts.tiles[blockIdx.x / p.num_bands]),  // the table has room past its end
        num_tiles_(*p.experts.num_tiles),
        next_(blockIdx.x),
        end_(num_tiles_ * p.num_bands),
        stride_(gridDim.x) {}

  // One without rows ends the list.
  __device__ __forceinline__ Piece next() {
    for (; next_ < end_ || start_round(); next_ += stride_) {
      const bool is_down = round_ > 0;
      const int num_bands = is_down ? p_.num_down_bands : p_.num_bands;
      const int index = next_ / num_bands;
      const int band = next_ - index * num_bands;
      const ExpertTile tile = next_ == blockIdx.x && !is_down ? first_tile_ : p_.experts.tiles[index];
      const int segment = tile.segment + (is_down ? kDownSegment : 0);
      const PackedSegment& weights = p_.segments[segment].weights;
      if (band >= weights.num_bands) continue;
      next_ += stride_;
      return {index,           segment,        band, tile.expert * weights.num_bands + band,
              tile.first_pair, tile.num_pairs, 0,    weights.num_spans};
    }
    return {};
  }

 private:
  __device__ __forceinline__ bool start_round() {
    constexpr int kExtraDowns = 3;  // about as long as a gate and up
    const int num_blocks = gridDim.x;
    const int num_gates = num_tiles_ * p_.num_bands;
    const int num_downs = num_tiles_ * p_.num_down_bands;
    const int num_left_out = num_gates > num_blocks ? round_up(num_gates, num_blocks) - num_gates : 0;
    const int num_extras = min(num_downs, num_left_out * kExtraDowns);
    const int from_last = num_blocks - 1 - blockIdx.x;
    while (next_ >= end_ && round_ < 2) {
      const bool is_extra = ++round_ == 1;
      next_ = from_last + (is_extra ? 0 : num_extras);
      end_ = !is_extra ? num_downs : from_last < num_left_out ? num_extras : 0;
      stride_ = is_extra ? num_left_out : num_blocks;
    }
    return next_ < end_;
  }

  const ProductParams& p_;
  ExpertTile first_tile_;
  int num_tiles_;
  int round_ = 0;  // gates and ups, extra downs, the other downs
  int next_;
  int end_;
  int stride_;
};

template <int kRows>
class Schedule {
 public:
  __device__ __forceinline__ Schedule(const ProductParams& p, std::byte* shared)
      : p_(p),
        shared_(shared),
        next_shared_span_(blockIdx.x * p.spans_per_share),
        next_tile_(p.experts.tiles != nullptr ? 0 : p.num_shared_tiles + blockIdx.x) {}

  // For experts, by whole warps.
  __device__ __forceinline__ bool next(Piece& piece) {
    return p_.experts.tiles != nullptr ? take_dealt(piece) : next_of_dense(piece);
  }

  // For experts: what came with the latest piece.
  __device__ __forceinline__ const DealtPiece<kRows>& dealt() const { return pieces(next_tile_ - 1).current(); }

  __device__ __forceinline__ bool next_of_dense(Piece& piece) {
    const int num_spans = p_.segments[0].weights.num_spans;
    const int share_end = min(static_cast<int>(blockIdx.x + 1) * p_.spans_per_share, p_.num_shared_tiles * num_spans);
    if (next_shared_span_ < share_end) {
      piece.tile = next_shared_span_ / num_spans;
      piece.first_span = next_shared_span_ - piece.tile * num_spans;
      piece.end_span = min(num_spans, share_end - piece.tile * num_spans);
      next_shared_span_ += piece.end_span - piece.first_span;
    } else if (next_tile_ < p_.num_bands * p_.num_row_tiles) {
      piece.tile = next_tile_;
      piece.first_span = 0;
      piece.end_span = num_spans;
      next_tile_ += gridDim.x;
    } else {
      return false;
    }
    locate_dense(piece);
    return true;
  }

 private:
  __device__ __forceinline__ void locate_dense(Piece& piece) const {
    int row_tile = 0;
    piece.band = piece.tile;
    if (p_.num_row_tiles > 1) {
      const int group_tiles = p_.row_tiles_together * p_.num_bands;
      const int first_row_tile = piece.tile / group_tiles * p_.row_tiles_together;
      const int group_height = min(p_.row_tiles_together, p_.num_row_tiles - first_row_tile);
      piece.band = piece.tile % group_tiles / group_height;
      row_tile = first_row_tile + piece.tile % group_tiles % group_height;
    }
    for (piece.segment = 0; piece.band >= p_.segments[piece.segment].weights.num_bands; ++piece.segment) {
      piece.band -= p_.segments[piece.segment].weights.num_bands;
    }
    piece.stored_band = piece.band;
    piece.first_row = row_tile * kRows;
    piece.num_rows = min(kRows, p_.num_rows - piece.first_row);
  }

  __device__ __forceinline__ DealtPieces<kRows> pieces(int count) const { return {shared_, count}; }

  __device__ __forceinline__ bool take_dealt(Piece& piece) {
    if (next_tile_ > 0) pieces(next_tile_ - 1).ring().release(threadIdx.x % 32 == 0);
    pieces(next_tile_++).ring().wait_filled();
    piece = dealt().piece;
    return piece.num_rows > 0;
  }

  const ProductParams& p_;
  std::byte* shared_;
  int next_shared_span_;
  int next_tile_;  // for experts, the number of pieces taken
};

}  // namespace outrider::kernels::cuda
