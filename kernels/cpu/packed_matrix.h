// The CPU's layout of a matrix.
#pragma once

#include <span>

#include "kernels/host/thread_pool.h"
#include "kernels/matrix.h"

namespace outrider::kernels::cpu {

// Stored as [expert][part][panel]. A panel is as many rows as a vector has lanes, with their bytes interleaved: each
// scale field and each other 32-bit word of a row's blocks lies beside the same one of the other rows. One load then
// gives every lane its own row's scale or next codes. Fields are in the order that the kernels first read
// them, or the processor's prefetcher loses the stream. Only the last panel's padding adds to the file's size.
class PackedMatrix final : public Matrix {
 public:
  PackedMatrix(const MatrixSpec& spec, int num_lanes, std::byte* storage);

  [[nodiscard]] size_t num_bytes() const { return expert_bytes_ * spec().num_experts; }
  [[nodiscard]] bool has_quantized_part() const;
  // Strips count through the parts, each starting a new one; a gated pair counts once.
  [[nodiscard]] int num_strips() const;
  // The panel that holds this row of the part.
  [[nodiscard]] std::byte* panel(int expert, size_t part, int row) const;

  void pack(std::span<const HostRows> rows, ThreadPool& pool);
  // Dequantises a row of the first expert. Rows count through the parts.
  void read_row(int row, std::span<float> values) const;

 private:
  int num_lanes_;
  std::byte* storage_;
  std::vector<size_t> part_offsets_bytes_;
  size_t expert_bytes_ = 0;
};

inline bool is_quantized(DType type) { return dtype_info(type).block_values > 1; }

}  // namespace outrider::kernels::cpu
