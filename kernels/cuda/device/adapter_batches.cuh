// What the adapters' kernels are told, and how their blocks find their rows.
#pragma once

#include "kernels/adapter_ops.h"
#include "kernels/cuda/product_params.h"
#include "kernels/cuda/step_plan.h"

namespace outrider::kernels::cuda {

inline constexpr int kBatchItems = 16;

struct AdaptedPart {
  const RankGroup* groups;
  const __half* a;
  const __half* b;
  int num_groups;
  int first_rank;
  int num_outputs;
  int first_column;  // of the base product's results, where they lie `column_step` apart
};

struct AdaptedMatrix {
  AdaptedPart parts[kMaxMatrixParts];
  int num_inputs;
  int column_step;  // 2 where gates and ups alternate
  Activation activation;
};

// An item is a row of the product's output: a row of the step, one of its output rows, or a (row, choice) pair.
// blockIdx.y names a batch of items that share their matrix and expert.
struct AdapterParams {
  AdaptedMatrix matrices[2];  // the second is the shared expert's
  StepPlan plan;
  int num_adapters;
  int num_items;  // dense only
  bool has_output_rows;
  ExpertWork experts;  // null for a dense product
  int tile_rows;

  const __half* input;
  int input_stride;
  const int* input_rows;  // as in ProductParams
  const TokenId* slot_tokens;
  float* ranks;  // [items][rank_stride]: scale * factor * A * x, wherever the scale is not 0
  int rank_stride;
  float* unmixed;  // [items][unmixed_stride]: gates and ups
  int unmixed_stride;
  void* output;
  int output_stride;
};

struct AdapterItem {
  int index = -1;  // or none
  int input_row = 0;
  const float* scales = nullptr;  // null also for an item that only pads the step

  [[nodiscard]] __device__ __forceinline__ float scale(const RankGroup& group) const {
    return scales == nullptr ? 0 : scales[group.adapter] * group.factor;
  }
};

struct AdapterBatch {
  int matrix = 0;
  int expert = 0;
  int first = 0;
  int num_items = 0;  // perhaps less than 1

  // The router writes the tiles, so this comes after wait_for_inputs.
  __device__ __forceinline__ explicit AdapterBatch(const AdapterParams& p) {
    const int batch = static_cast<int>(blockIdx.y);
    const int tile_batches = ceil_div(p.tile_rows, kBatchItems);
    if (p.experts.tiles == nullptr) {
      first = batch * kBatchItems;
      num_items = min(kBatchItems, p.num_items - first);
    } else if (batch / tile_batches < *p.experts.num_tiles) {
      const ExpertTile tile = p.experts.tiles[batch / tile_batches];
      const int offset = batch % tile_batches * kBatchItems;
      matrix = tile.segment;
      expert = tile.expert;
      first = tile.first_pair + offset;
      num_items = min(kBatchItems, tile.num_pairs - offset);
    }
  }

  [[nodiscard]] __device__ __forceinline__ AdapterItem item(const AdapterParams& p, int i) const {
    if (i >= num_items) return {};
    const int at = first + i;
    const auto scales_of = [&](int row) { return p.plan.adapter_scales + p.plan.rows[row].slot * p.num_adapters; };
    if (p.experts.tiles != nullptr) return {p.experts.pairs[at], p.input_rows[at], scales_of(p.experts.rows[at])};
    if (at >= (p.has_output_rows ? p.plan.counts->num_outputs : p.plan.counts->num_rows)) return {at};
    const int row = p.has_output_rows ? p.plan.output_rows[at] : at;
    return {at, row, scales_of(row)};
  }

  // Row `rank` of this expert's A or B.
  [[nodiscard]] __device__ __forceinline__ const __half* rank_row(const __half* values, const AdaptedPart& part,
                                                                  int rank, int width) const {
    return values + static_cast<size_t>(expert * part.num_groups * kGroupRanks + rank) * padded_width(width);
  }
};

}  // namespace outrider::kernels::cuda
