// Low-rank adapters on the host: A's products come first, and B's are added to the matrix's own as those are made.
#pragma once

#include <span>

#include "kernels/adapter_ops.h"
#include "kernels/backend.h"

namespace outrider::kernels {

// What adapters add to the rows of one product. The default adds nothing.
struct AdapterTerms {
  const MatrixSpec* spec = nullptr;
  const MatrixAdapters* adapters = nullptr;
  int expert = 0;
  float* ranks = nullptr;  // [rows][adapters->num_ranks()]: scale * factor * A * x

  // `values` are the part's outputs from `first_output` on, for the product's row number `index`.
  void add(size_t part, size_t index, int first_output, std::span<float> values) const;
  // The same for one row of the matrix, counted through all its parts.
  [[nodiscard]] float term(size_t index, int stored_row) const;
};

// The rows of a product, in its order.
struct AdaptedRows {
  const float* input = nullptr;
  std::span<const int> input_rows;
  const int* step_rows = nullptr;  // whose scales they take
};

// The start of a host backend's workspace.
struct AdapterWorkspace {
  AdapterWorkspace() = default;
  AdapterWorkspace(const StepLimits& limits, std::byte* workspace);  // null to learn the size alone

  float* ranks = nullptr;   // for all rows of all experts
  float* branch = nullptr;  // [rows][width]: what an op brings to the stream
  size_t num_bytes = 0;
};

}  // namespace outrider::kernels
