// The arguments of the ops that apply low-rank adapters.
//
// An adapter adds scale * factor * B * A * x to a part's result, before any activation. The scale is that of the row's
// run in StepLayout::adapter_scales. A row whose scales are all 0 gets the very bits that the plain op would give it.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/ops.h"

namespace outrider::kernels {

inline constexpr int kGroupRanks = 8;  // each adapter's rank is padded with zeros to whole groups

struct RankGroup {
  int32_t adapter = 0;
  float factor = 0;
};

// All adapters of one part, with their ranks end to end. The values are of Backend::activation_type() in plain rows,
// since the padding of a packed matrix would be many times a small rank's size.
struct PartAdapters {
  int num_groups = 0;
  const RankGroup* groups = nullptr;
  const void* a = nullptr;  // [experts][ranks][padded_width(inputs)]; an embedding's inputs are its tokens
  const void* b = nullptr;  // [experts][ranks][padded_width(outputs)], which is B transposed
};

struct MatrixAdapters {
  std::array<PartAdapters, kMaxMatrixParts> parts;

  [[nodiscard]] int first_rank(size_t part) const {
    int rank = 0;
    for (size_t i = 0; i < part; ++i) rank += parts[i].num_groups * kGroupRanks;
    return rank;
  }
  // What StepLimits::max_adapter_ranks must cover.
  [[nodiscard]] int num_ranks() const { return first_rank(parts.size()); }
};

// One of Backend's ops of the same name, with that op's arguments. Only in a step that has adapter_scales.
struct AdaptedProductOp {
  enum class Kind : uint8_t { kEmbed, kProject, kProjectIntoStream, kProjectLogits };

  Kind kind = Kind::kProject;
  const Matrix* matrix = nullptr;
  const MatrixAdapters* adapters = nullptr;
  const float* bias = nullptr;
  Activations input;
  Activations output;
  Stream stream;
  float* logits = nullptr;
};

// For the matrices of an ExpertsOp, in such a step. Each may be null.
struct ExpertAdapters {
  const MatrixAdapters* router = nullptr;
  const MatrixAdapters* gate_up = nullptr;
  const MatrixAdapters* down = nullptr;
  const MatrixAdapters* shared_gate_up = nullptr;
  const MatrixAdapters* shared_down = nullptr;
};

// StepLimits::max_adapted_outputs counts the values of a row that are held in FP32 until the adapters' terms are in. It
// must cover the stream's width, a gated matrix's gates and ups, and this if a gated matrix of experts has adapters.
constexpr int unmixed_width(const ExpertsShape& shape) {
  return (shape.num_used + 1) * 2 * std::max(shape.expert_width, shape.shared_width);
}

}  // namespace outrider::kernels
