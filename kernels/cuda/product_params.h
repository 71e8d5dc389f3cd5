// What the host tells the product kernel (device/product.cuh).
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>

#include "kernels/cuda/packed_matrix.h"
#include "kernels/cuda/target.h"

namespace outrider::kernels::cuda {

// What becomes of a result.
enum class Epilogue : int32_t {
  kStoreHalf,
  kStoreFloat,
  kAddFloat,
  kGatePairs,   // rows alternate between gate and up; stores their activation as FP16
  kGateStored,  // the output holds the gate already, and the result is the up
};

struct ProductSegment {
  PackedSegment weights;  // no bands: nothing to do
  Epilogue epilogue = Epilogue::kStoreHalf;
  int first_output = 0;
  int num_inputs = 0;
  Activation activation = Activation::kSilu;
  int bias_stride = 1;
  const float* bias = nullptr;  // for each row of the weights, through all experts, without the padding
};

// Up to one tile's height of the (row, choice) pairs that chose one expert.
struct alignas(16) ExpertTile {
  int expert = 0;   // within its segment
  int segment = 0;  // 0 for a routed expert, 1 for the shared one
  int first_pair = 0;
  int num_pairs = 0;
};

// Made on the device by the router.
struct ExpertWork {
  int* num_tiles = nullptr;
  ExpertTile* tiles = nullptr;
  int* pairs = nullptr;           // row * pairs of a row + choice; also the row of the experts' own buffers
  int* rows = nullptr;            // of the step, for each entry of `pairs`
  uint32_t* num_gated = nullptr;  // for each tile: the warps that have stored their part of its hidden rows
};

// A tile is one band of the weights times up to kRows rows of input. Blocks take tiles in turn. So that none idles in
// the last round, the first `num_shared_tiles` are laid end to end and dealt out in equal numbers of spans; the block
// that starts a shared tile adds up its parts. It waits only for the next few blocks, for whom the part comes first.
// Cards start blocks in order, so that cannot hang even where only a few run at once.
struct ProductParams {
  CUtensorMap input_map;  // dense only, on Hopper; boxes of one panel
  ProductSegment segments[kMaxMatrixParts];
  int num_bands;  // dense: of all segments together; experts: of the larger segment
  void* output;
  int output_stride;
  int weights_offset;  // the ring of weight blocks in shared memory
  int slot_bytes;
  int num_slots;

  // Dense.
  int num_rows;
  int num_row_tiles;
  int row_tiles_together;  // tiles run through this many row tiles before the next band, for the L2 cache's sake
  int num_shared_tiles;
  int spans_per_share;
  uint4* part_mail;  // [blocks][kBandStrips][kRows / 8][32]; zero between launches

  // Where there is no input_map.
  const __half* input;
  int input_row_bytes;

  // Experts.
  ExpertWork experts;     // null for a dense product
  const int* input_rows;  // ExpertWork::rows or ExpertWork::pairs

  // The down product, if it is in the same launch. It has segments kDownSegment and the next, and reads `output`.
  int num_down_bands;
  int down_stride;
  __half* down_output;
};

inline constexpr int kDownSegment = 2;

inline constexpr int kMaxWeightSlots = 12;
inline constexpr int kMaxInputStages = 6;
inline constexpr int kNumDealtPieces = 4;
inline constexpr int kProductBarrierBytes = 384;
// A warpgroup's results pass through shared memory this many rows at a time. The padding spreads them over the banks.
inline constexpr int kStagedRows = 32;
inline constexpr int kStagedBytes = kStagedRows * (kBandRows + 16);

// How the kernel for tiles of `num_rows` rows is built.
struct ProductGeometry {
  int num_rows;
  Target target;

  // Volta multiplies 16 rows at a time. Taller tiles need Hopper's registers and shared memory.
  [[nodiscard]] __host__ __device__ constexpr bool exists() const {
    if (target.is_hopper) return true;
    return num_rows >= (target.is_volta() ? 16 : 8) && num_rows <= (target.sure_shared_bytes() > 64 * 1024 ? 128 : 96);
  }
  // Two blocks of a light kernel fit on a multiprocessor.
  [[nodiscard]] __host__ __device__ constexpr bool is_light() const { return num_rows <= 64; }
  [[nodiscard]] __host__ __device__ constexpr int num_threads() const { return is_light() ? 320 : 384; }
  // The ring of inputs in shared memory.
  [[nodiscard]] __host__ __device__ constexpr int stage_panels() const {
    if (!target.has_async_copies()) return num_rows <= 16 ? 2 : 1;
    return num_rows <= 16 ? 4 : num_rows <= 32 ? 2 : 1;
  }
  [[nodiscard]] __host__ __device__ constexpr int num_stages() const {
    if (!target.has_async_copies() || (!target.is_hopper && !is_light())) return 2;
    return num_rows >= 16 && num_rows <= 64 ? 3 : num_rows == 96 || num_rows == 128 ? 6 : num_rows == 160 ? 5 : 4;
  }
  [[nodiscard]] __host__ __device__ constexpr int panel_bytes() const { return num_rows * 128; }
  [[nodiscard]] __host__ __device__ constexpr int stage_bytes() const { return stage_panels() * panel_bytes(); }
  // Shared memory holds the ring of inputs, two buffers of results for each warpgroup, the barriers, an expert
  // product's ring of pieces, and the ring of weights.
  [[nodiscard]] __host__ __device__ constexpr bool stages_results() const { return target.is_hopper && !is_light(); }
  [[nodiscard]] __host__ __device__ constexpr int results_offset() const { return num_stages() * stage_bytes(); }
  [[nodiscard]] __host__ __device__ constexpr int barriers_offset() const {
    return results_offset() + (stages_results() ? 4 * kStagedBytes : 0);
  }
  [[nodiscard]] constexpr int weights_offset(bool is_dense) const {
    return barriers_offset() + kProductBarrierBytes + (is_dense ? 0 : kNumDealtPieces * dealt_piece_bytes());
  }
  [[nodiscard]] __host__ __device__ constexpr int dealt_piece_bytes() const {
    return (kBandRows + 2 * num_rows + 8) * 4;
  }
};

using ProductKernel = void (*)(ProductParams, uint64_t*);

// Each height is compiled by itself, from product_kernel.cu.in.
template <int kRows>
ProductKernel product_kernel_for(bool has_usual_formats);

}  // namespace outrider::kernels::cuda
