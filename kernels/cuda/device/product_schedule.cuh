// Which pieces of a product a block computes. Its loading and computing warps all walk the same list.
#pragma once

#include <initializer_list>

#include "kernels/cuda/device/instructions.cuh"
#include "kernels/cuda/product_params.h"

namespace outrider::kernels::cuda {

// Spans [first_span, end_span) of one tile.
struct Piece {
  int tile;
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
class Schedule {
 public:
  // For experts, this reads the router's output.
  __device__ __forceinline__ explicit Schedule(const ProductParams& p)
      : p_(p),
        next_shared_span_(blockIdx.x * p.spans_per_share),
        next_tile_(p.num_shared_tiles + blockIdx.x),
        num_tiles_(p.num_bands * (p.experts.tiles != nullptr ? *p.experts.num_tiles : p.num_row_tiles)) {}

  __device__ __forceinline__ bool next(Piece& piece) {
    if (p_.experts.tiles != nullptr) return next_of_experts(piece);
    const int num_spans = p_.segments[0].weights.num_spans;
    const int share_end = min(static_cast<int>(blockIdx.x + 1) * p_.spans_per_share, p_.num_shared_tiles * num_spans);
    if (next_shared_span_ < share_end) {
      piece.tile = next_shared_span_ / num_spans;
      piece.first_span = next_shared_span_ - piece.tile * num_spans;
      piece.end_span = min(num_spans, share_end - piece.tile * num_spans);
      next_shared_span_ += piece.end_span - piece.first_span;
    } else if (next_tile_ < num_tiles_) {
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

  __device__ __forceinline__ bool next_of_experts(Piece& piece) {
    for (;; next_tile_ += gridDim.x) {
      // Read before the count is known, so that the two loads overlap; the table has room past its end.
      const ExpertTile tile = p_.experts.tiles[next_tile_ / p_.num_bands];
      if (next_tile_ >= num_tiles_) return false;
      const PackedSegment& weights = p_.segments[tile.segment].weights;
      const int band = next_tile_ % p_.num_bands;
      if (band >= weights.num_bands) continue;
      piece = {next_tile_,      tile.segment,   band, tile.expert * weights.num_bands + band,
               tile.first_pair, tile.num_pairs, 0,    weights.num_spans};
      next_tile_ += gridDim.x;
      return true;
    }
  }

  const ProductParams& p_;
  int next_shared_span_;
  int next_tile_;
  int num_tiles_;
};

}  // namespace outrider::kernels::cuda
