// Weight matrices: how one is described before loading, and the handle that a backend returns for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/dtype.h"

namespace outrider::kernels {

inline constexpr int kMaxMatrixParts = 4;

// One tensor of the file: `num_outputs` rows (for each expert) of MatrixSpec::num_inputs values.
struct MatrixPart {
  DType type = DType::kF32;
  int num_outputs = 0;
};

// What is made of a gate g and an up u.
enum class Activation : int32_t {
  kSilu,         // SiLU(g) * u
  kGelu,         // GELU(g) * u, in the tanh form
  kExactGelu,    // GELU(g) * u, with erf; not for a gated matrix
  kClampedSilu,  // with g at most kGateLimit and u within it: g * sigmoid(kGateSharpness * g) * (u + 1)
};

inline constexpr float kGateLimit = 7;
inline constexpr float kGateSharpness = 1.702F;

// Tensors that read the same input are loaded as one matrix, so that one op computes them all.
struct MatrixSpec {
  std::vector<MatrixPart> parts;  // 1 to kMaxMatrixParts; their types may differ
  int num_inputs = 0;
  int num_experts = 1;  // more than one only with a single part or a gated pair
  // False: the parts' outputs lie side by side. True: the parts are {gate, up}, and output = activation(gate, up).
  bool gated = false;
  Activation activation = Activation::kSilu;

  [[nodiscard]] int num_outputs() const {
    if (gated) return parts.front().num_outputs;
    int total = 0;
    for (const MatrixPart& part : parts) total += part.num_outputs;
    return total;
  }
};

// A part's rows in host memory, in GGUF's block layout, with no alignment promised.
struct HostRows {
  const std::byte* data = nullptr;
  size_t expert_stride_bytes = 0;  // from one expert's first row to the next one's; unused for a single expert
};

// A matrix in its backend's own layout. It points into storage that the caller owns.
class Matrix {
 public:
  explicit Matrix(MatrixSpec spec) : spec_(std::move(spec)) {}
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  virtual ~Matrix() = default;

  [[nodiscard]] const MatrixSpec& spec() const { return spec_; }

 private:
  MatrixSpec spec_;
};

}  // namespace outrider::kernels
