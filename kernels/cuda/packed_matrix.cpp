#include "kernels/cuda/packed_matrix.h"

#include <cstdlib>
#include <string>
#include <utility>

#include "kernels/backend.h"
#include "kernels/coded_blocks.h"
#include "kernels/cuda/runtime.h"

namespace outrider::kernels::cuda {
namespace {

template <DType kType>
void set_levels(PackedSegment& segment) {
  constexpr bool kIsBiased = format_of(kType) == WeightFormat::kTable3;
  for (size_t code = 0; code < sizeof segment.levels; ++code) {
    const int8_t level = CodedBlock<kType>::kLevels[code];
    segment.levels[code / 4] |= static_cast<uint32_t>(kIsBiased ? level + 128 : std::abs(level)) << (code % 4 * 8);
  }
}

template <DType... kTypes>
void set_levels_if_among(DType type, PackedSegment& segment) {
  ((type == kTypes ? set_levels<kTypes>(segment) : void()), ...);
}

PackedSegment empty_segment(DType type) {
  using enum DType;
  PackedSegment segment{.format = format_of(type)};
  set_levels_if_among<kQ3_K, kIQ2_XXS, kIQ2_XS, kIQ2_S, kIQ3_XXS, kIQ3_S, kIQ4_NL, kIQ4_XS>(type, segment);
  return segment;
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
      segments_.push_back({.packed = empty_segment(parts[i].type), .first_part = static_cast<int>(i)});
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
