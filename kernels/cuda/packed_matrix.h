// The one layout that weights have on the device, for decode, prefill, experts and embedding look-ups alike.
//
// A matrix is one segment for each run of parts with the same type. A segment's rows (gate and up rows alternate) are
// cut into bands of 128, and its columns into blocks. A band's blocks lie end to end, so one copy brings a whole block
// to shared memory. A block is 8 strips of 16 rows, one for each warp; device/strip.cuh describes a strip.
// Rows are padded with zeros to whole bands, and columns to whole spans of 256.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/matrix.h"

namespace outrider::kernels::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kBandStrips = 8;
inline constexpr int kBandRows = kStripRows * kBandStrips;
inline constexpr int kSpanColumns = 256;

// Every product kernel is compiled for each format, so the rarer types share some, and then take more bytes than in
// the file.
enum class WeightFormat : int32_t {
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kQ4_0,
  kQ8_0,
  kHalf,  // F32 and BF16 too, as the FP16 operands that the tensor cores would be given, scaled row by row
  kMXFP4,
  kQ5_1,
  kQ2_K,
  kTable3,  // codes of 3 or 4 bits stand for PackedSegment::levels
  kTable4,
  kWideTable4,  // with scales in FP16
};

// Those of a Q4_K_M file. On Hopper, products have a second kernel for these alone, whose shorter code starts sooner.
constexpr bool is_usual(WeightFormat format) {
  return format == WeightFormat::kQ4_K || format == WeightFormat::kQ6_K || format == WeightFormat::kHalf;
}

constexpr WeightFormat format_of(DType type) {
  switch (type) {
    case DType::kQ4_K:
      return WeightFormat::kQ4_K;
    case DType::kQ5_K:
      return WeightFormat::kQ5_K;
    case DType::kQ6_K:
      return WeightFormat::kQ6_K;
    case DType::kQ4_0:
      return WeightFormat::kQ4_0;
    case DType::kQ8_0:
      return WeightFormat::kQ8_0;
    case DType::kMXFP4:
      return WeightFormat::kMXFP4;
    case DType::kQ4_1:
    case DType::kQ5_0:
    case DType::kQ5_1:
      return WeightFormat::kQ5_1;
    case DType::kQ2_K:
      return WeightFormat::kQ2_K;
    case DType::kQ3_K:
    case DType::kIQ2_XXS:
    case DType::kIQ2_XS:
    case DType::kIQ2_S:
      return WeightFormat::kTable3;
    case DType::kIQ4_XS:
    case DType::kIQ3_XXS:
    case DType::kIQ3_S:
      return WeightFormat::kTable4;
    case DType::kIQ4_NL:
      return WeightFormat::kWideTable4;
    case DType::kF32:
    case DType::kF16:
    case DType::kBF16:
      break;
  }
  return WeightFormat::kHalf;
}

__host__ __device__ constexpr int block_columns(WeightFormat format) {
  return format == WeightFormat::kHalf ? 64 : format == WeightFormat::kQ8_0 ? 128 : kSpanColumns;
}

__host__ __device__ constexpr int strip_bytes(WeightFormat format) {
  switch (format) {
    case WeightFormat::kQ5_K:
      return 2816;
    case WeightFormat::kQ6_K:
      return 3360;
    case WeightFormat::kQ5_1:
      return 3072;
    case WeightFormat::kQ2_K:
      return 1344;
    case WeightFormat::kTable3:
      return 1760;
    case WeightFormat::kQ8_0:
    case WeightFormat::kMXFP4:
    case WeightFormat::kTable4:
      return 2176;
    case WeightFormat::kHalf:
      return 2048;
    default:
      return 2304;
  }
}

__host__ __device__ constexpr int block_bytes(WeightFormat format) { return kBandStrips * strip_bytes(format); }

__host__ __device__ constexpr int span_blocks(WeightFormat format) { return kSpanColumns / block_columns(format); }

struct PackedSegment {
  std::byte* blocks = nullptr;  // [experts][num_bands][blocks of a band]
  float* row_scales = nullptr;  // [experts][num_bands * kBandRows]: powers of two that multiply a row's result
  WeightFormat format = WeightFormat::kHalf;
  int num_rows = 0;  // of one expert
  int num_bands = 0;
  int num_spans = 0;
  // A byte for each code. kTable3: the level plus 128. kTable4: its magnitude; the first eight are negative.
  uint32_t levels[4] = {};

  // `band` counts through all experts.
  [[nodiscard]] __host__ __device__ std::byte* block(int band, int index) const {
    return blocks + (static_cast<size_t>(band) * num_spans * span_blocks(format) + index) * block_bytes(format);
  }
};

class PackedMatrix final : public Matrix {
 public:
  struct Segment {
    PackedSegment packed;
    int first_part = 0;
    int num_parts = 0;
  };

  // Lays the matrix out in `storage`, which may be null to learn the size alone.
  PackedMatrix(MatrixSpec matrix_spec, std::byte* storage);

  [[nodiscard]] const std::vector<Segment>& segments() const { return segments_; }
  [[nodiscard]] size_t num_bytes() const { return num_bytes_; }
  // Gate and up rows alternate in one segment. A gated pair of two types is two segments instead.
  [[nodiscard]] bool is_interleaved() const { return spec().gated && segments_.size() == 1; }

 private:
  std::vector<Segment> segments_;
  size_t num_bytes_ = 0;
};

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

}  // namespace outrider::kernels::cuda
