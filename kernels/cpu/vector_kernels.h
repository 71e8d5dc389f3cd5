// The inner loops of the CPU backend. vector_kernels.cpp is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/step.h"

namespace outrider::kernels::cpu {

inline constexpr int kGroupValues = 32;
inline constexpr int kStripColumns = 32;  // whole vectors in every instruction set
inline constexpr int kTileRows = 32;
inline constexpr int kMaxHeadSize = 512;

constexpr int num_strips(int num_columns) { return (num_columns + kStripColumns - 1) / kStripColumns; }

// Where a value lies in a table that is stored as [strip][row][kStripColumns], so that a strip can be read as a stream.
static constexpr ptrdiff_t strip_offset(ptrdiff_t row, ptrdiff_t column, ptrdiff_t num_rows) {
  return (column / kStripColumns * num_rows + row) * kStripColumns + column % kStripColumns;
}

// Activations rounded to 8 bits, which is how quantised matrices read them: value = scale * code.
struct InputGroup {
  int8_t codes[kGroupValues];
  float scale;
  float sum;             // of the values
  int16_t half_sums[2];  // of the codes
};

// Up to kStripColumns outputs for up to kTileRows rows. See PackedMatrix for the panels.
struct ProductTile {
  DType type;
  const std::byte* panels;
  int num_panels;
  int num_inputs;
  const void* const* rows;  // InputGroups for a quantised type, and floats otherwise
  int num_rows;
  float* result;  // [num_rows][kStripColumns]
};

// A quantised page holds, for each block of a head, an FP16 scale for each token and then the bytes of GGUF's codes:
// [byte][token] for keys, and [token][byte] for values.
inline constexpr ptrdiff_t kCachedScalesBytes = ptrdiff_t{2} * kPageTokens;

static constexpr ptrdiff_t cached_block_bytes(DType type) {
  return kCachedScalesBytes + ptrdiff_t{kPageTokens} * (type == DType::kQ8_0 ? kGroupValues : kGroupValues / 2);
}

// One page of one KV head, for up to kTileRows queries whose softmax is carried from page to page.
struct AttentionTile {
  DType key_type;
  DType value_type;
  const std::byte* keys;    // in 16 bits, [head_size][kPageTokens], strip by strip
  const std::byte* values;  // likewise [kPageTokens][value_width]
  int head_size;
  int value_width;  // head_size in whole strips
  int num_queries;
  const float* queries;  // [num_queries][value_width], times the score scale
  const int* starts;     // [num_queries], the first position that each sees
  const int* ends;       // [num_queries], past the last; never decreasing
  int first_position;    // of the page
  float* largest;        // [num_queries], the largest score so far
  float* totals;         // [num_queries], of exp(score - largest)
  float* sums;           // [num_queries][value_width], of the values weighted likewise
};

// One token for one strip of a head's value columns.
struct DeltaStrip {
  float* memory;  // [head_size][kStripColumns]
  int head_size;
  const float* query;
  const float* key;
  const float* value;  // [kStripColumns]
  float decay;
  float beta;
  float* output;  // [kStripColumns]
};

// No function's result for a row or a query depends on the others in the call.
struct VectorKernels {
  int num_lanes;
  void (*quantize)(const float* values, int num_groups, InputGroup* groups);
  void (*multiply)(const ProductTile& tile);
  void (*attend)(const AttentionTile& tile);
  void (*apply_delta_rule)(const DeltaStrip& strip);
  void (*apply_silu)(float* values, int size);
  void (*apply_sigmoid)(float* values, int size);
  double (*sum_exp)(const float* values, int size, float largest);  // of values - largest
};

extern const VectorKernels kPortableKernels;
extern const VectorKernels kAvx2Kernels;
extern const VectorKernels kAvx512Kernels;
extern const VectorKernels kNeonKernels;

}  // namespace outrider::kernels::cpu
