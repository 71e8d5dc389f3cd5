#include "kernels/cuda/repack.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <type_traits>

#include "kernels/backend.h"
#include "kernels/cuda/device/coded_repack.cuh"
#include "kernels/cuda/device/stored_row.cuh"
#include "kernels/cuda/device/weight_formats.cuh"

namespace outrider::kernels::cuda {
namespace {

constexpr int kNumLoaders = 8;
constexpr size_t kMinPieceBytes = size_t{4} << 20U;
constexpr int kRepackWarps = 8;

// ---- One row in the file's layout ----

__device__ float half_at(const uint8_t* bytes) { return __half2float(load<__half>(bytes)); }

template <DType kType>
struct FileRow : StoredRow<kType> {
  static constexpr bool kAffine = kType == DType::kQ4_K || kType == DType::kQ5_K;
  static constexpr bool kFloat = kType == DType::kF32 || kType == DType::kF16 || kType == DType::kBF16;
  using Stored = StoredRow<kType>;
  using Stored::block_at, Stored::is_padding, Stored::kBlockValues;

  // Unpacking makes a code of 1 into 2 to the minus this.
  __device__ static constexpr int code_exponent(int row) {
    const bool high_nibble = row % 2 == 1 && (kAffine || kType == DType::kQ4_0);
    return kFloat ? 0 : high_nibble ? 20 : 24;
  }

  // A float type's value, or a block's d. It is zero in the padding, and so is the weight.
  __device__ float factor(int column) const {
    if (is_padding(column)) return 0;
    if (kType == DType::kF32) return load<float>(block_at(column));
    if (kType == DType::kBF16) return __uint_as_float(uint32_t{load<uint16_t>(block_at(column))} << 16);
    return half_at(block_at(column) + (kType == DType::kQ6_K ? 208 : 0));
  }

  __device__ float minimum_factor(int column) const { return half_at(block_at(column) + 2); }

  // The most that unpacking can make of a block's stored factors, before the boost.
  __device__ float magnitude(int column) const {
    if (kAffine) return fmaxf(64 * fabsf(factor(column)), 16 * fabsf(minimum_factor(column)));
    return (kType == DType::kQ6_K ? 128 : 1) * fabsf(factor(column));
  }

  __device__ uint32_t code(int column) const {
    if (is_padding(column)) return 0;
    const uint8_t* b = block_at(column);
    const int i = column % kBlockValues;
    if (kType == DType::kQ8_0) return b[2 + i] ^ 0x80U;
    if (kType == DType::kQ4_0) return (b[2 + i % 16] >> (i / 16 * 4)) & 15;
    if (kType == DType::kQ6_K) {
      const uint32_t low = (b[i / 128 * 64 + i % 64] >> (i % 128 / 64 * 4)) & 15;
      return low | ((b[128 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2)) & 3) << 4;
    }
    const uint32_t low = (b[(kType == DType::kQ5_K ? 48 : 16) + i / 64 * 32 + i % 32] >> (i % 64 / 32 * 4)) & 15;
    return kType == DType::kQ5_K ? low | ((b[16 + i % 32] >> (i / 32)) & 1) << 4 : low;
  }

  // Q4_K and Q5_K: the 6-bit scale or minimum of group `group` of the block at `column`.
  __device__ uint32_t six_bits(int column, int group, bool minimum) const {
    const uint8_t* fields = block_at(column) + 4;
    const uint32_t first = fields[group % 4 + (minimum ? 4 : 0)];
    return group < 4 ? first & 63 : ((fields[group + 4] >> (minimum ? 4 : 0)) & 15) | (first >> 6) << 4;
  }

  // Q6_K: the scale of `column`, plus 128.
  __device__ uint32_t biased_scale(int column) const { return block_at(column)[192 + column % 256 / 16] ^ 0x80U; }
};

// ---- Writing a strip; device/weight_formats.cuh reads it ----

template <DType kType>
__device__ uint32_t factor_pair(const FileRow<kType> (&rows)[2], int column) {
  return pack_halves(rows[0].factor(column) * rows[0].boost, rows[1].factor(column) * rows[1].boost);
}

template <DType kType>
__device__ void write_affine_header(const FileRow<kType> (&rows)[2], int column, int lane, std::byte* strip) {
  if (lane % 4 > 1) return;
  const bool minimum = lane % 4 == 1;
  uint32_t pairs[8];
#pragma unroll
  for (int group = 0; group < 8; ++group) {
    pairs[group] = rows[0].six_bits(column, group, minimum) | rows[1].six_bits(column, group, minimum) << 16;
  }
  const uint32_t factors = minimum ? pack_halves(-rows[0].minimum_factor(column) * rows[0].boost,
                                                 -rows[1].minimum_factor(column) * rows[1].boost * 16)
                                   : factor_pair(rows, column);
  const uint3 words = pack_six_bit_pairs(pairs);
  store(strip + AffineStrip<false>::kHeaders + (minimum ? 128 : 0) + lane / 4 * 16,
        uint4{factors, words.x, words.y, words.z});
}

// `column` is the chunk's first, and `chunk` its index within the strip.
template <DType kType>
__device__ void write_chunk(const FileRow<kType> (&rows)[2], int column, int chunk, int lane, std::byte* strip) {
  uint32_t pairs[16];
#pragma unroll
  for (int pair = 0; pair < 16; ++pair) {
    const FileRow<kType>& row = rows[pair % 2];
    const int at = column + pair_column(pair, lane);
    pairs[pair] = FileRow<kType>::kFloat ? pack_halves(row.factor(at) * row.boost, row.factor(at + 1) * row.boost)
                                         : row.code(at) | row.code(at + 1) << 16;
  }
  const auto store_words = [&](int offset, auto word) {
    store(strip + offset + lane * 16, uint4{word(0), word(1), word(2), word(3)});
  };
  const bool leads_quad = lane % 4 == 0;

  if constexpr (FileRow<kType>::kFloat) {
#pragma unroll
    for (int step = 0; step < 4; ++step) store_words(step * 512, [&](int i) { return pairs[step * 4 + i]; });
  } else if constexpr (kType == DType::kQ6_K) {
    using Layout = Strip<WeightFormat::kQ6_K>;
    const uint3 first = pack_six_bit_pairs(pairs);
    const uint3 second = pack_six_bit_pairs(pairs + 8);
    store(strip + Layout::kCodes + chunk * 512 + lane * 16, uint4{first.x, first.y, first.z, second.x});
    store(strip + Layout::kMoreCodes + chunk * 256 + lane * 8, uint2{second.y, second.z});
    const auto scales = [&](int at) { return rows[0].biased_scale(at) | rows[1].biased_scale(at) << 16; };
    if (leads_quad) {
      store(strip + Layout::kScales + chunk * 64 + lane / 4 * 8,
            uint2{scales(column) | scales(column + 16) << 8, scales(column + 32) | scales(column + 48) << 8});
      if (chunk == 0) store(strip + Layout::kFactors + lane / 4 * 4, factor_pair(rows, column));
    }
  } else if constexpr (kType == DType::kQ8_0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_words(chunk * 1024 + half * 512,
                  [&](int i) { return pairs[half * 8 + 2 * i] | pairs[half * 8 + 2 * i + 1] << 8; });
    }
  } else {
    const auto nibbles = [&](int pair) { return (pairs[pair] & (0x0F * kBothHalves)) << (pair % 4 * 4); };
    store_words(chunk * 512,
                [&](int s) { return nibbles(4 * s) | nibbles(4 * s + 1) | nibbles(4 * s + 2) | nibbles(4 * s + 3); });
  }

  if constexpr (kType == DType::kQ5_K) {
    store(strip + AffineStrip<true>::kHighBits + chunk * 128 + lane * 4, pack_fifth_bits(pairs));
  }
  if constexpr (FileRow<kType>::kAffine) {
    if (chunk == 0) write_affine_header(rows, column, lane, strip);
  }
  if constexpr (kType == DType::kQ4_0 || kType == DType::kQ8_0) {
    if (leads_quad) {
      store(strip + SymmetricStrip<false>::kScales + chunk * 64 + lane / 4 * 8,
            uint2{factor_pair(rows, column), factor_pair(rows, column + 32)});
    }
  }
}

struct RepackParams {
  PackedSegment segment;
  const uint8_t* rows;  // 16 for each block of the grid
  size_t row_bytes;
  int num_columns;
  int first_strip;  // counted through all bands and experts
};

template <DType kType>
using RowOf = std::conditional_t<std::is_base_of_v<BlockBytes, CodedBlock<kType>>, CodedRow<kType>, FileRow<kType>>;

template <typename Row>
__global__ void __launch_bounds__(kRepackWarps * 32) repack_kernel(const RepackParams p) {
  __shared__ float boosts[kStripRows];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int strip = p.first_strip + blockIdx.x;
  const auto file_row = [&](int row, float boost) {
    return Row{{p.rows + (blockIdx.x * kStripRows + row) * p.row_bytes, p.num_columns, boost}};
  };

  for (int row = warp; row < kStripRows; row += kRepackWarps) {
    float magnitude = 0;
    for (int column = lane * Row::kBlockValues; column < p.num_columns; column += 32 * Row::kBlockValues) {
      magnitude = fmaxf(magnitude, file_row(row, 1).magnitude(column));
    }
    // The boost puts the row's largest factor between 2^14 and 2^15, near the top of FP16's range.
    const int exponent = 14 - max(-60, min(60, ilogbf(lanes_max(magnitude))));
    if (lane == 0) {
      boosts[row] = ldexpf(1, exponent);
      p.segment.row_scales[static_cast<size_t>(strip) * kStripRows + row] =
          ldexpf(1, Row::code_exponent(row) - exponent);
    }
  }
  __syncthreads();

  const int first_row = lane / 4 * 2;
  const Row rows[2] = {file_row(first_row, boosts[first_row]), file_row(first_row + 1, boosts[first_row + 1])};
  const int block_chunks = block_columns(p.segment.format) / kChunkColumns;
  for (int chunk = warp; chunk * kChunkColumns < p.segment.num_spans * kSpanColumns; chunk += kRepackWarps) {
    std::byte* block = p.segment.block(strip / kBandStrips, chunk / block_chunks);
    write_chunk(rows, chunk * kChunkColumns, chunk % block_chunks, lane,
                block + strip % kBandStrips * strip_bytes(p.segment.format));
  }
}

template <size_t... kIndex>
auto repack_kernel_for(DType type, std::index_sequence<kIndex...>) {
  void (*kernel)(RepackParams) = nullptr;
  ((kernel = kDTypes[kIndex].type == type ? repack_kernel<RowOf<kDTypes[kIndex].type>> : kernel), ...);
  return kernel;
}

// Where a segment's row is in host memory; null for padding. `row` counts through all experts' padded rows.
const std::byte* find_row(const PackedMatrix& matrix, const PackedMatrix::Segment& segment,
                          std::span<const HostRows> parts, size_t row_bytes, int64_t row) {
  const int64_t padded_rows = int64_t{segment.packed.num_bands} * kBandRows;
  const int64_t expert = row / padded_rows;
  row %= padded_rows;
  if (row >= segment.packed.num_rows) return nullptr;
  int part = segment.first_part;
  if (matrix.is_interleaved()) {
    part = static_cast<int>(row % 2);
    row /= 2;
  }
  for (; row >= matrix.spec().parts[part].num_outputs; ++part) row -= matrix.spec().parts[part].num_outputs;
  return parts[part].data + expert * parts[part].expert_stride_bytes + row * row_bytes;
}

}  // namespace

size_t Repacker::staging_bytes(int max_matrix_inputs) {
  return kNumLoaders * std::max(kMinPieceBytes, round_up(kStripRows * sizeof(float) * max_matrix_inputs, 256));
}

Repacker::Repacker(int device_index, int max_matrix_inputs, std::byte* device_scratch)
    : device_index_(device_index),
      piece_bytes_(staging_bytes(max_matrix_inputs) / kNumLoaders),
      device_scratch_(device_scratch),
      pinned_(make_pinned(staging_bytes(max_matrix_inputs))) {
  for (int i = 0; i < kNumLoaders; ++i) streams_.push_back(make_stream());
}

void Repacker::load(const PackedMatrix& matrix, std::span<const HostRows> rows) {
  for (const PackedMatrix::Segment& segment : matrix.segments()) load_segment(matrix, segment, rows);
}

void Repacker::load_segment(const PackedMatrix& matrix, const PackedMatrix::Segment& segment,
                            std::span<const HostRows> rows) {
  const DType type = matrix.spec().parts[segment.first_part].type;
  const size_t row_bytes = dtype_bytes(type, matrix.spec().num_inputs);
  const int num_strips = matrix.spec().num_experts * segment.packed.num_bands * kBandStrips;
  const int piece_strips = static_cast<int>(piece_bytes_ / (kStripRows * row_bytes));
  if (piece_strips == 0) throw BackendError("a matrix has longer rows than the backend was prepared for");
  const auto kernel = repack_kernel_for(type, std::make_index_sequence<kDTypes.size()>());

  std::atomic<int> next_strip = 0;
  const auto load_pieces = [&](int loader) {
    check(cudaSetDevice(device_index_), "choosing the device");
    std::byte* pinned = pinned_.get() + loader * piece_bytes_;
    std::byte* scratch = device_scratch_ + loader * piece_bytes_;
    cudaStream_t stream = streams_[loader].get();
    for (int first = 0; (first = next_strip.fetch_add(piece_strips)) < num_strips;) {
      const int count = std::min(piece_strips, num_strips - first);
      for (int row = 0; row < count * kStripRows; ++row) {
        const std::byte* source = find_row(matrix, segment, rows, row_bytes, int64_t{first} * kStripRows + row);
        if (source == nullptr) {
          std::memset(pinned + row * row_bytes, 0, row_bytes);
        } else {
          std::memcpy(pinned + row * row_bytes, source, row_bytes);
        }
      }
      check(cudaMemcpyAsync(scratch, pinned, count * kStripRows * row_bytes, cudaMemcpyHostToDevice, stream),
            "sending weights");
      kernel<<<count, kRepackWarps * 32, 0, stream>>>(
          {segment.packed, reinterpret_cast<const uint8_t*>(scratch), row_bytes, matrix.spec().num_inputs, first});
      check(cudaGetLastError(), "repacking weights");
      check(cudaStreamSynchronize(stream), "repacking weights");
    }
  };

  std::vector<std::future<void>> others;
  for (int loader = 1; loader < std::min(kNumLoaders, ceil_div(num_strips, piece_strips)); ++loader) {
    others.push_back(std::async(std::launch::async, load_pieces, loader));
  }
  load_pieces(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace outrider::kernels::cuda
