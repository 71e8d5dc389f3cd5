// Writes the strips of device/coded_formats.cuh, for repack.cu.
#pragma once

#include "kernels/coded_blocks.h"
#include "kernels/cuda/device/coded_formats.cuh"
#include "kernels/cuda/device/stored_row.cuh"

namespace outrider::kernels::cuda {

static __device__ const Grids kDeviceGrids = kGrids;

// In the padding its units are zero, and so are its weights.
template <DType kType>
struct CodedRow : StoredRow<kType> {
  using Block = CodedBlock<kType>;
  static constexpr WeightFormat kFormat = format_of(kType);
  using Stored = StoredRow<kType>;
  using Stored::block_at, Stored::is_padding, Stored::kBlockValues, Stored::boost;

  // Unpacking makes a level of 1 into 2 to the minus this.
  __device__ static constexpr int code_exponent(int row) {
    if (kFormat == WeightFormat::kMXFP4) return 15;
    return 24 - row % 2 * (kFormat == WeightFormat::kQ5_1 ? 4 : kFormat == WeightFormat::kQ2_K ? 2 : 0);
  }

  __device__ Block block(int column) const {
    Block result{};
    result.bytes = block_at(column);
    result.grids = &kDeviceGrids;
    return result;
  }

  // Both units include the boost.
  __device__ float unit(int column) const {
    if (is_padding(column)) return 0;
    if constexpr (kType == DType::kMXFP4) return __uint_as_float(block(column).unit_bits()) * boost;
    return __half2float(load<__half>(block_at(column) + Block::kUnitAt)) * Block::kUnitScale * boost;
  }

  __device__ float offset_unit(int column) const {
    if (Block::kOffsetUnitAt < 0 || is_padding(column)) return 0;
    return __half2float(load<__half>(block_at(column) + Block::kOffsetUnitAt)) * Block::kOffsetSign * boost;
  }

  // The most that unpacking can make of a block's stored units.
  __device__ float magnitude(int column) const {
    return fmaxf(Block::kMaxFactor * fabsf(unit(column)),
                 (kBlockValues == 32 ? 0.0625F : 4) * fabsf(offset_unit(column)));
  }

  // Out of line, or 32 copies for each type would take long to compile.
  __device__ __noinline__ uint32_t code(int column) const {
    return is_padding(column) ? 0 : block(column).code(column % kBlockValues);
  }

  // For blocks of 256, which have no padding.
  __device__ int factor(int column) const { return block(column).factor(column % kBlockValues); }
  __device__ int offset(int column) const { return block(column).offset(column % kBlockValues); }
};

// One lane's share of a chunk. A quad's first lane writes the scales of its two rows.
template <DType kType>
class CodedChunkWriter {
  using Row = CodedRow<kType>;
  template <WeightFormat kFormat>
  using For = FormatTag<kFormat>;

 public:
  __device__ CodedChunkWriter(const Row (&rows)[2], int column, int chunk, int lane, std::byte* strip)
      : rows_(rows), column_(column), chunk_(chunk), lane_(lane), strip_(strip) {
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const int at = column + pair_column(pair, lane);
      pairs_[pair] = rows[pair % 2].code(at) | rows[pair % 2].code(at + 1) << 16;
    }
  }

  __device__ void write(For<WeightFormat::kMXFP4>) const {
    using Layout = Strip<WeightFormat::kMXFP4>;
    store_steps(Layout::kCodes, [](uint32_t pair, int i) {
      return (pair & (8 * kBothHalves)) << (12 - Layout::sign_shift(i)) | (pair & (7 * kBothHalves))
                                                                              << (9 - Layout::magnitude_shift(i));
    });
    const auto tops = [&](int at) { return units(at) & (0xFF00 * kBothHalves); };
    store_for_quad(Layout::kScales + chunk_ * 4, 16, tops(column_) >> 8 | tops(column_ + 32));
  }

  __device__ void write(For<WeightFormat::kQ5_1>) const {
    using Layout = Strip<WeightFormat::kQ5_1>;
    store_steps(Layout::kCodes, [](uint32_t pair, int i) { return (pair & (0x0F * kBothHalves)) << (4 * i); });
    store(strip_ + Layout::kHighBits + chunk_ * 128 + lane_ * 4, pack_fifth_bits(pairs_));
    const auto offset = [&](int h, int at) {
      constexpr int kFirstLevel = Row::Block::kLevels[0];
      return ldexpf(rows_[h].offset_unit(at) + kFirstLevel * rows_[h].unit(at), -Row::code_exponent(h));
    };
    const auto offsets = [&](int at) { return pack_halves(offset(0, at), offset(1, at)); };
    store_for_quad(Layout::kScales + chunk_ * 128, 16,
                   uint4{units(column_), offsets(column_), units(column_ + 32), offsets(column_ + 32)});
  }

  __device__ void write(For<WeightFormat::kQ2_K>) const {
    using Layout = Strip<WeightFormat::kQ2_K>;
    const auto codes = [&](int step) { return step_word(step, [](uint32_t pair, int i) { return pair << (2 * i); }); };
    store(strip_ + Layout::kCodes + chunk_ * 256 + lane_ * 8,
          uint2{codes(0) | codes(1) << 8, codes(2) | codes(3) << 8});
    const auto both = [&](int h, int at) -> uint32_t { return rows_[h].factor(at) | rows_[h].offset(at) << 4; };
    const auto scales = [&](int step) { return both(0, column_ + 16 * step) | both(1, column_ + 16 * step) << 16; };
    store_for_quad(Layout::kScales + chunk_ * 64, 8, uint2{scales(0) | scales(1) << 8, scales(2) | scales(3) << 8});
    if (chunk_ != 0) return;
    store_for_quad(
        Layout::kFactors, 8,
        uint2{units(column_), pack_halves(rows_[0].offset_unit(column_), rows_[1].offset_unit(column_) * 4)});
  }

  __device__ void write(For<WeightFormat::kTable4>) const {
    using Layout = Strip<WeightFormat::kTable4>;
    store_steps(Layout::kCodes, as_nibbles);
    if (chunk_ != 0) return;
    store_for_quad(Layout::kFactors, 4, units(column_));
    store_for_quad(Layout::kScales, 12, eight_scales(32));
  }

  __device__ void write(For<WeightFormat::kWideTable4>) const {
    using Layout = Strip<WeightFormat::kTable4>;
    store_steps(Layout::kCodes, as_nibbles);
    store_for_quad(Layout::kFactors + chunk_ * 64, 4, units(column_));
    store_for_quad(Layout::kFactors + chunk_ * 64 + 32, 4, units(column_ + 32));
  }

  __device__ void write(For<WeightFormat::kTable3>) const {
    using Layout = Strip<WeightFormat::kTable3>;
    const auto word = [&](int step) {
      return step_word(step, as_nibbles) | (step_word(3, as_nibbles) >> step & 0x11111111U) << 3;
    };
    store(strip_ + Layout::kCodes + chunk_ * 256 + lane_ * 8, uint2{word(0), word(1)});
    store(strip_ + Layout::kMoreCodes + chunk_ * 128 + lane_ * 4, word(2));
    if (chunk_ % 2 != 0) return;
    const uint3 scales = eight_scales(16);
    if (chunk_ == 0) store_for_quad(Layout::kScales, 16, uint4{units(column_), scales.x, scales.y, scales.z});
    if (chunk_ == 2) store_for_quad(Layout::kMoreScales, 12, scales);
  }

 private:
  __device__ static uint32_t as_nibbles(uint32_t pair, int i) {
    return ((pair | pair >> 8) & 0x0F0FU) << (i / 2 * 16 + i % 2 * 4);
  }

  // place(pair, i) gives the bits of the step's pair i.
  template <typename Place>
  __device__ uint32_t step_word(int step, Place place) const {
    const uint32_t* pairs = pairs_ + 4 * step;
    return place(pairs[0], 0) | place(pairs[1], 1) | place(pairs[2], 2) | place(pairs[3], 3);
  }

  template <typename Place>
  __device__ void store_steps(int offset, Place place) const {
    store(strip_ + offset + chunk_ * 512 + lane_ * 16,
          uint4{step_word(0, place), step_word(1, place), step_word(2, place), step_word(3, place)});
  }

  template <typename Value>
  __device__ void store_for_quad(int offset, int stride_bytes, Value value) const {
    if (lane_ % 4 == 0) store(strip_ + offset + lane_ / 4 * stride_bytes, value);
  }

  __device__ uint32_t units(int column) const { return pack_halves(rows_[0].unit(column), rows_[1].unit(column)); }

  // From the chunk's first column on, as signed_scale reads them.
  __device__ uint3 eight_scales(int group_columns) const {
    uint32_t pairs[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = column_ + i * group_columns;
      pairs[i] = (rows_[0].factor(at) + 32) | (rows_[1].factor(at) + 32) << 16;
    }
    return pack_six_bit_pairs(pairs);
  }

  const Row (&rows_)[2];
  int column_;  // the chunk's first
  int chunk_;   // its index within the strip
  int lane_;
  std::byte* strip_;
  uint32_t pairs_[16];
};

template <DType kType>
__device__ void write_chunk(const CodedRow<kType> (&rows)[2], int column, int chunk, int lane, std::byte* strip) {
  CodedChunkWriter<kType>(rows, column, chunk, lane, strip).write(FormatTag<CodedRow<kType>::kFormat>{});
}

}  // namespace outrider::kernels::cuda
