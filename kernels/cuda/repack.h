// Brings a matrix from the file's layout in host memory to the packed one on the device.
#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/packed_matrix.h"
#include "kernels/cuda/runtime.h"

namespace outrider::kernels::cuda {

// Several threads each copy a piece at a time to page-locked memory, send it and repack it there, since one thread
// cannot read the page cache as fast as the bus takes it.
class Repacker {
 public:
  // Needed both as page-locked memory, which the repacker takes itself, and as device scratch.
  static size_t staging_bytes(int max_matrix_inputs);

  Repacker(int device_index, int max_matrix_inputs, std::byte* device_scratch);

  // Returns when the matrix is whole. Nothing else may use the scratch meanwhile.
  void load(const PackedMatrix& matrix, std::span<const HostRows> rows);

 private:
  void load_segment(const PackedMatrix& matrix, const PackedMatrix::Segment& segment, std::span<const HostRows> rows);

  int device_index_;
  size_t piece_bytes_;
  std::byte* device_scratch_;
  PinnedBytes pinned_;
  std::vector<OwnedStream> streams_;
};

}  // namespace outrider::kernels::cuda
