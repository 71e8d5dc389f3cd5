#include "kernels/cuda/packed_matrix.h"

#include <string>
#include <utility>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"

namespace outrider::kernels::cuda {
namespace {

WeightFormat format_of(DType type) {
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
    case DType::kF32:
    case DType::kF16:
    case DType::kBF16:
      return WeightFormat::kHalf;
  }
  throw BackendError("CUDA has no kernels for this tensor type");
}

}  // namespace

PackedMatrix::PackedMatrix(MatrixSpec matrix_spec, std::byte* storage) : Matrix(std::move(matrix_spec)) {
  if (spec().num_inputs % 8 != 0) {
    throw BackendError("CUDA needs matrix rows whose length is a multiple of 8, not " +
                       std::to_string(spec().num_inputs) + "; use -ngl 0");
  }
  const std::vector<MatrixPart>& parts = spec().parts;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i == 0 || parts[i].type != parts[i - 1].type) {
      segments_.push_back({.packed = {.format = format_of(parts[i].type)}, .first_part = static_cast<int>(i)});
    }
    segments_.back().num_parts += 1;
    segments_.back().packed.num_rows += parts[i].num_outputs;
  }

  Carver carver(storage);
  for (Segment& segment : segments_) {
    PackedSegment& layout = segment.packed;
    layout.num_bands = ceil_div(layout.num_rows, kBandRows);
    layout.num_spans = ceil_div(spec().num_inputs, kSpanColumns);
    const size_t num_bands = static_cast<size_t>(spec().num_experts) * layout.num_bands;
    layout.blocks =
        carver.take<std::byte>(num_bands * layout.num_spans * span_blocks(layout.format) * block_bytes(layout.format));
    layout.row_scales = carver.take<float>(num_bands * kBandRows);
  }
  num_bytes_ = carver.used_bytes();
}

}  // namespace outrider::kernels::cuda
