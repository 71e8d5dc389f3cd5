// Compiled once for each instruction set, under the rules in simd.h.
#include "kernels/cpu/vector_kernels.h"

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vector_products.h"
#include "kernels/step.h"

namespace outrider::kernels::cpu {
namespace {

constexpr float kInfinity = __builtin_inff();

// c[rows][width] += a[rows][depth] * b[depth][width], with b in FP16 and every sum taken in order of depth.
struct HalfProduct {
  const float* a;
  ptrdiff_t a_stride;
  const uint16_t* b;
  float* c;
  ptrdiff_t width;
  int depth;
};

template <int kRows>
void accumulate_rows(const HalfProduct& product, int first_row) {
  constexpr ptrdiff_t kVectors = 2;
  const float* a = product.a + first_row * product.a_stride;
  for (ptrdiff_t column = 0; column < product.width; column += kVectors * kLanes) {
    float* c = product.c + first_row * product.width + column;
    Floats sums[kRows][kVectors];
    for (int row = 0; row < kRows; ++row) {
      for (ptrdiff_t v = 0; v < kVectors; ++v) sums[row][v] = load<Floats>(c + row * product.width + v * kLanes);
    }
    for (int i = 0; i < product.depth; ++i) {
      for (ptrdiff_t v = 0; v < kVectors; ++v) {
        const Floats b = load_f16(product.b + i * product.width + column + v * kLanes);
        for (int row = 0; row < kRows; ++row)
          sums[row][v] = multiply_add(splat(a[row * product.a_stride + i]), b, sums[row][v]);
      }
    }
    for (int row = 0; row < kRows; ++row) {
      for (ptrdiff_t v = 0; v < kVectors; ++v) store(c + row * product.width + v * kLanes, sums[row][v]);
    }
  }
}

void accumulate(const HalfProduct& product, int num_rows) {
  int row = 0;
  for (; row + 6 <= num_rows && num_rows - row != 8; row += 6) accumulate_rows<6>(product, row);
  for (; row + 4 <= num_rows; row += 4) accumulate_rows<4>(product, row);
  for (; row + 2 <= num_rows; row += 2) accumulate_rows<2>(product, row);
  if (row < num_rows) accumulate_rows<1>(product, row);
}

// Turns a query's scores for the page into weights. A page that it cannot see changes nothing, not even a last bit.
void update_softmax(const AttentionTile& tile, int query, float* scores) {
  const int num_visible = tile.positions[query] + 1 - tile.first_position;
  for (int token = num_visible > 0 ? num_visible : 0; token < kPageTokens; ++token) scores[token] = -kInfinity;
  Floats maxima = splat(tile.largest[query]);
  for (int token = 0; token < kPageTokens; token += kLanes) maxima = max(maxima, load<Floats>(scores + token));
  const float largest = max_of_lanes(maxima);
  if (largest != tile.largest[query]) {
    const float shrink = exp(splat(tile.largest[query] - largest))[0];
    float* sums = tile.sums + ptrdiff_t{query} * tile.value_width;
    for (int i = 0; i < tile.value_width; ++i) sums[i] *= shrink;
    tile.totals[query] *= shrink;
    tile.largest[query] = largest;
  }
  Floats total{};
  for (int token = 0; token < kPageTokens; token += kLanes) {
    const Floats weights = exp(load<Floats>(scores + token) - largest);
    store(scores + token, weights);
    total += weights;
  }
  tile.totals[query] += sum_of_lanes(total);
}

void attend(const AttentionTile& tile) {
  alignas(64) float scores[kTileRows * kPageTokens];
  std::memset(scores, 0, sizeof(float) * kPageTokens * tile.num_queries);
  accumulate({tile.queries, tile.value_width, tile.keys, scores, kPageTokens, tile.head_size}, tile.num_queries);
  for (int query = 0; query < tile.num_queries; ++query)
    update_softmax(tile, query, &scores[ptrdiff_t{query} * kPageTokens]);
  // Values past the last query are another sequence's, and might not be finite.
  const int num_visible = tile.positions[tile.num_queries - 1] + 1 - tile.first_position;
  const int depth = num_visible < kPageTokens ? num_visible : kPageTokens;
  accumulate({scores, kPageTokens, tile.values, tile.sums, tile.value_width, depth}, tile.num_queries);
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
