// Compiled once for each instruction set, under the rules in simd.h.
#include "kernels/cpu/vector_kernels.h"

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vector_attention.h"
#include "kernels/cpu/vector_coded.h"
#include "kernels/cpu/vector_dense.h"
#include "kernels/cpu/vector_grids.h"
#include "kernels/cpu/vector_quantized.h"

namespace outrider::kernels::cpu {
namespace {

void multiply(const ProductTile& tile) {
  using enum DType;
  switch (tile.type) {
    case kF32:
      return multiply_dense<kF32>(tile);
    case kF16:
      return multiply_dense<kF16>(tile);
    case kBF16:
      return multiply_dense<kBF16>(tile);
    case kQ8_0:
      return multiply_quantized<kQ8_0, Q8_0Group>(tile);
    case kQ4_0:
      return multiply_quantized<kQ4_0, Q4_0Group>(tile);
    case kQ4_K:
      return multiply_quantized<kQ4_K, Q4KOrQ5KGroup<false>, /*kUnrolls=*/true>(tile);
    case kQ5_K:
      return multiply_quantized<kQ5_K, Q4KOrQ5KGroup<true>, /*kUnrolls=*/true>(tile);
    case kQ6_K:
      return multiply_quantized<kQ6_K, Q6KGroup, /*kUnrolls=*/true>(tile);
    case kQ4_1:
      return multiply_quantized<kQ4_1, SmallBlockGroup<kQ4_1>>(tile);
    case kQ5_0:
      return multiply_quantized<kQ5_0, SmallBlockGroup<kQ5_0>>(tile);
    case kQ5_1:
      return multiply_quantized<kQ5_1, SmallBlockGroup<kQ5_1>>(tile);
    case kQ2_K:
      return multiply_quantized<kQ2_K, Q2KGroup>(tile);
    case kQ3_K:
      return multiply_quantized<kQ3_K, Q3KGroup>(tile);
    case kMXFP4:
      return multiply_quantized<kMXFP4, MXFP4Group>(tile);
    case kIQ4_NL:
      return multiply_quantized<kIQ4_NL, IQ4NLGroup>(tile);
    case kIQ4_XS:
      return multiply_quantized<kIQ4_XS, IQ4XSGroup>(tile);
    case kIQ3_XXS:
      return multiply_quantized<kIQ3_XXS, IQ3XXSGroup>(tile);
    case kIQ3_S:
      return multiply_quantized<kIQ3_S, IQ3SGroup, /*kUnrolls=*/false, IQ3SBlock>(tile);
    case kIQ2_XXS:
      return multiply_quantized<kIQ2_XXS, IQ2XXSGroup>(tile);
    case kIQ2_XS:
      return multiply_quantized<kIQ2_XS, IQ2XSGroup, /*kUnrolls=*/false, IQ2XSBlock>(tile);
    case kIQ2_S:
      return multiply_quantized<kIQ2_S, IQ2SGroup, /*kUnrolls=*/false, IQ2SBlock>(tile);
  }
}

void apply_delta_rule(const DeltaStrip& arguments) {
  constexpr ptrdiff_t kVectors = kStripColumns / kLanes;
  const DeltaStrip strip = arguments;  // a copy, which the stores below cannot be thought to change
  Floats recalled[kVectors] = {};
  for (ptrdiff_t i = 0; i < strip.head_size; ++i) {
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      recalled[v] =
          multiply_add(load<Floats>(strip.memory + (i * kVectors + v) * kLanes), splat(strip.key[i]), recalled[v]);
    }
  }
  Floats delta[kVectors];
  for (ptrdiff_t v = 0; v < kVectors; ++v)
    delta[v] = (load<Floats>(strip.value + v * kLanes) - recalled[v] * strip.decay) * strip.beta;
  Floats output[kVectors] = {};
  for (ptrdiff_t i = 0; i < strip.head_size; ++i) {
    const Floats key = splat(strip.key[i]);
    const Floats query = splat(strip.query[i]);
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      float* at = strip.memory + (i * kVectors + v) * kLanes;
      const Floats updated = multiply_add(key, delta[v], load<Floats>(at) * strip.decay);
      store(at, updated);
      output[v] = multiply_add(updated, query, output[v]);
    }
  }
  for (ptrdiff_t v = 0; v < kVectors; ++v) store(strip.output + v * kLanes, output[v]);
}

Floats load_first(const float* values, int count, float filler) {
  Floats vector = splat(filler);
  std::memcpy(&vector, values, sizeof(float) * count);
  return vector;
}

Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
Floats silu(Floats x) { return x / (1 + exp(-x)); }

template <Floats (*kFunction)(Floats)>
void apply(float* values, int size) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) store(values + i, kFunction(load<Floats>(values + i)));
  if (i == size) return;
  const Floats last = kFunction(load_first(values + i, size - i, 0));
  std::memcpy(values + i, &last, sizeof(float) * (size - i));
}

double sum_exp(const float* values, int size, float largest) {
  // One FP32 sum over a whole vocabulary would drop the small terms, which together matter.
  constexpr int kValuesPerSum = 16 * kLanes;
  double total = 0;
  int i = 0;
  while (i + kLanes <= size) {
    Floats sum{};
    for (const int end = i + kValuesPerSum; i < end && i + kLanes <= size; i += kLanes)
      sum += exp(load<Floats>(values + i) - largest);
    total += sum_of_lanes(sum);
  }
  return total + sum_of_lanes(exp(load_first(values + i, size - i, -kInfinity) - largest));
}

}  // namespace

constinit const VectorKernels OUTRIDER_KERNELS_NAME{kLanes,           quantize,    multiply,       attend,
                                                    apply_delta_rule, apply<silu>, apply<sigmoid>, sum_exp};

}  // namespace outrider::kernels::cpu
