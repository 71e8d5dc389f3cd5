#include "kernels/tools/quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "kernels/reference/dequantize.h"
#include "kernels/tools/scale_search.h"

namespace outrider::kernels {
namespace {

// Appends a block's fields one after another.
class FieldWriter {
 public:
  explicit FieldWriter(std::byte* start) : at_(start) {}

  void u8(int value) { *at_++ = static_cast<std::byte>(value); }
  void u16(uint16_t bits) {
    std::memcpy(at_, &bits, sizeof bits);
    at_ += sizeof bits;
  }

  // Bits kFirstBit and up of each code, kNumBits of them. The codes of one byte lie kStride apart, lowest bits first.
  template <int kFirstBit, int kNumBits, int kStride>
  void bits(std::span<const uint8_t> codes) {
    constexpr int kCodesPerByte = 8 / kNumBits;
    for (size_t first = 0; first < codes.size(); first += size_t{kStride} * kCodesPerByte) {
      for (size_t i = first; i < first + kStride; ++i) {
        int byte = 0;
        for (size_t field = 0; field < kCodesPerByte; ++field) {
          byte |= ((codes[i + field * kStride] >> kFirstBit) & ((1 << kNumBits) - 1)) << (field * kNumBits);
        }
        u8(byte);
      }
    }
  }

 private:
  std::byte* at_;
};

// With 8 bits a search gains nothing that a model shows. Code -128 is left out, since some readers negate codes.
void encode_q8_0(std::span<const float> values, FieldWriter& out) {
  for (size_t first = 0; first < values.size(); first += 32) {
    const std::span block = values.subspan(first, 32);
    float largest = 0;
    for (const float value : block) largest = std::max(largest, std::abs(value));
    const float scale = largest / 127;
    const float per_scale = scale > 1e-30F ? 1 / scale : 0;
    out.u16(float_to_f16(scale));
    for (const float value : block) out.u8(static_cast<int>(std::lround(value * per_scale)));
  }
}

RunValues padded_run(std::span<const float> values) {
  RunValues run{};
  std::ranges::copy(values, run.begin());
  return run;
}

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int kCodeBits, Offsets kOffsets>
void encode_plain(std::span<const float> values, FieldWriter& out) {
  const PlainRun run = search_plain_run(padded_run(values), {32, kCodeBits, kOffsets});
  for (size_t block = 0; block < values.size() / 32; ++block) {
    const std::span codes = std::span(run.codes).subspan(block * 32, 32);
    out.u16(run.scales[block]);
    if (kOffsets != Offsets::kNone) out.u16(run.offsets[block]);
    if (kCodeBits == 5) out.bits<4, 1, 1>(codes);
    out.bits<0, 4, 16>(codes);
  }
}

void encode_q2_k(std::span<const float> values, FieldWriter& out) {
  const FactoredRun run = search_factored_run(padded_run(values), {16, 2, Offsets::kNegative}, /*factor_bits=*/4);
  for (int group = 0; group < 16; ++group) out.u8(run.scale_factors[group] | (run.offset_factors[group] << 4));
  out.bits<0, 2, 32>(run.codes);
  out.u16(run.scale_unit);
  out.u16(run.offset_unit);
}

void encode_q3_k(std::span<const float> values, FieldWriter& out) {
  const FactoredRun run = search_factored_run(padded_run(values), {16, 3, Offsets::kNone}, /*factor_bits=*/6);
  std::array<uint8_t, 16> factors{};
  std::ranges::transform(run.scale_factors, factors.begin(), [](int factor) { return factor + 32; });
  out.bits<2, 1, 32>(run.codes);
  out.bits<0, 2, 32>(run.codes);
  out.bits<0, 4, 8>(factors);
  out.bits<4, 2, 4>(factors);
  out.u16(run.scale_unit);
}

template <int kCodeBits>
void encode_q4_k_or_q5_k(std::span<const float> values, FieldWriter& out) {
  const FactoredRun run =
      search_factored_run(padded_run(values), {32, kCodeBits, Offsets::kNegative}, /*factor_bits=*/6);
  out.u16(run.scale_unit);
  out.u16(run.offset_unit);
  for (const auto* factors : {&run.scale_factors, &run.offset_factors}) {
    for (int group = 0; group < 4; ++group) out.u8((*factors)[group] | ((*factors)[group + 4] >> 4 << 6));
  }
  for (int group = 4; group < 8; ++group) {
    out.u8((run.scale_factors[group] & 15) | ((run.offset_factors[group] & 15) << 4));
  }
  if (kCodeBits == 5) out.bits<4, 1, 32>(run.codes);
  out.bits<0, 4, 32>(run.codes);
}

void encode_q6_k(std::span<const float> values, FieldWriter& out) {
  const FactoredRun run = search_factored_run(padded_run(values), {16, 6, Offsets::kNone}, /*factor_bits=*/8);
  out.bits<0, 4, 64>(run.codes);
  out.bits<4, 2, 32>(run.codes);
  for (const int factor : run.scale_factors) out.u8(factor);
  out.u16(run.scale_unit);
}

template <uint16_t (*kNarrow)(float)>
void encode_halves(std::span<const float> values, FieldWriter& out) {
  for (const float value : values) out.u16(kNarrow(value));
}

// It takes up to kRunValues values.
using RunEncoder = void (*)(std::span<const float>, FieldWriter&);

RunEncoder find_encoder(DType type) {
  switch (type) {
    case DType::kF16:
      return encode_halves<float_to_f16>;
    case DType::kBF16:
      return encode_halves<float_to_bf16>;
    case DType::kQ8_0:
      return encode_q8_0;
    case DType::kQ4_0:
      return encode_plain<4, Offsets::kNone>;
    case DType::kQ4_1:
      return encode_plain<4, Offsets::kAny>;
    case DType::kQ5_0:
      return encode_plain<5, Offsets::kNone>;
    case DType::kQ5_1:
      return encode_plain<5, Offsets::kAny>;
    case DType::kQ2_K:
      return encode_q2_k;
    case DType::kQ3_K:
      return encode_q3_k;
    case DType::kQ4_K:
      return encode_q4_k_or_q5_k<4>;
    case DType::kQ5_K:
      return encode_q4_k_or_q5_k<5>;
    case DType::kQ6_K:
      return encode_q6_k;
    default:
      throw std::logic_error("this type cannot be written");
  }
}

}  // namespace

bool can_hold(DType type, std::span<const float> values) {
  float limit = f16_to_float(0x7BFF);
  if (type == DType::kBF16) limit = bf16_to_float(0x7F7F);
  if (type == DType::kF32) limit = std::numeric_limits<float>::max();
  return std::ranges::all_of(values, [limit](float value) { return std::abs(value) <= limit; });
}

void quantize(DType type, std::span<const float> values, std::byte* blocks) {
  if (type == DType::kF32) {
    std::ranges::copy(std::as_bytes(values), blocks);
    return;
  }
  const RunEncoder encode = find_encoder(type);
  FieldWriter out(blocks);
  for (size_t first = 0; first < values.size(); first += kRunValues) {
    encode(values.subspan(first, std::min<size_t>(kRunValues, values.size() - first)), out);
  }
}

}  // namespace outrider::kernels
