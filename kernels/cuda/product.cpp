// Chooses a product's tile height and its division among blocks.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>

#include "kernels/cuda/chain.h"

namespace outrider::kernels::cuda {
namespace {

struct TileKernel {
  int num_rows;
  ProductKernel (*kernel)(bool has_usual_formats);
};

constexpr std::array<TileKernel, 9> kTileKernels{{{8, product_kernel_for<8>},
                                                  {16, product_kernel_for<16>},
                                                  {32, product_kernel_for<32>},
                                                  {64, product_kernel_for<64>},
                                                  {96, product_kernel_for<96>},
                                                  {128, product_kernel_for<128>},
                                                  {160, product_kernel_for<160>},
                                                  {192, product_kernel_for<192>},
                                                  {256, product_kernel_for<256>}}};

// Of the 228 KiB of an H100's multiprocessor. Light blocks leave some, so that the small kernel after them can already
// be waiting there, and so that the second of a pair still fits if the first was placed behind a small kernel's block.
constexpr int kPairedSharedBytes = 109 * 1024;
constexpr int kLightSharedBytes = 200 * 1024;
constexpr int kHeavySharedBytes = 227 * 1024;

// Below this, a paired block's ring would be too short to stream.
constexpr int kMinPairedSharedBytes = 80 * 1024;

using TileKernels = std::span<const TileKernel>;

TileKernels kernels_for(Target target) {
  const auto exists = [&](const TileKernel& tile) { return ProductGeometry{tile.num_rows, target}.exists(); };
  const auto* first = std::ranges::find_if(kTileKernels, exists);
  return {first, std::find_if_not(first, kTileKernels.end(), exists)};
}

// Or the tallest there is.
const TileKernel& kernel_for_at_least(TileKernels kernels, int num_rows) {
  return *std::find_if(kernels.begin(), kernels.end() - 1,
                       [&](const TileKernel& tile) { return tile.num_rows >= num_rows; });
}

// The driver keeps 1 KiB for each block.
int paired_shared_bytes(const Queue& queue) {
  return std::min(kPairedSharedBytes, (queue.max_shared_bytes() - 1024) / 2);
}

// The height that wastes least on padding, counting a tile's fixed cost as some rows' worth. Tiles too few for half the
// card count as that many, which gives a narrow matrix such as a router lower ones.
int dense_tile_rows(int num_rows, int num_bands, const Queue& queue, int fixed_cost_rows) {
  const TileKernels kernels = kernels_for(queue.target());
  const int min_tiles = num_rows > kernels.back().num_rows ? queue.num_multiprocessors() / 2 : 0;
  const auto cost = [&](const TileKernel& tile) {
    return std::max(min_tiles, num_bands * ceil_div(num_rows, tile.num_rows)) * (tile.num_rows + fixed_cost_rows);
  };
  const std::span candidates(&kernel_for_at_least(kernels, std::min(num_rows, 64)), std::to_address(kernels.end()));
  return std::ranges::min(candidates, {}, cost).num_rows;
}

CUtensorMap make_input_map(const void* input, int num_inputs, int num_rows, int tile_rows) {
  static const auto encode = OUTRIDER_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  const std::array<cuuint64_t, 2> dims{static_cast<cuuint64_t>(num_inputs), static_cast<cuuint64_t>(num_rows)};
  const cuuint64_t row_bytes = dims[0] * sizeof(__half);
  const std::array<cuuint32_t, 2> box{64, static_cast<cuuint32_t>(tile_rows)};
  const std::array<cuuint32_t, 2> element_strides{1, 1};
  CUtensorMap map{};
  check(encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(input), dims.data(), &row_bytes, box.data(),
               element_strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a product's input");
  return map;
}

// Two light blocks on a multiprocessor hide each other's latencies, and unpack faster. A smaller matrix does better
// with one, whose ring then takes in most of its weights before the inputs are ready.
int max_blocks_for(const Queue& queue, int tile_rows, bool is_large) {
  const bool pairs =
      ProductGeometry{tile_rows}.is_light() && is_large && paired_shared_bytes(queue) >= kMinPairedSharedBytes;
  return queue.num_multiprocessors() * (pairs ? 2 : 1);
}

// Returns the number of blocks. Up to kInvariantRows rows, the result depends on the matrix and the card alone.
int share_tiles(ProductParams& params, int tile_rows, int max_blocks) {
  // Joining costs a trip through the L2 cache for each part, which grows with the tile.
  constexpr int kMinSavedSpans = 3;
  const int max_parts = tile_rows <= 32 ? 8 : tile_rows <= 64 ? 6 : 4;
  const int num_tiles = params.num_bands * params.num_row_tiles;
  const int num_spans = params.segments[0].weights.num_spans;
  // A few blocks that ran on after a single round would leave memory idle, so a short product is shared out whole.
  const bool shares_all = ProductGeometry{tile_rows}.is_light() && num_tiles < 2 * max_blocks;
  const int num_shared = shares_all ? num_tiles : num_tiles % max_blocks;
  const int share = std::max(ceil_div(num_shared * num_spans, max_blocks), ceil_div(num_spans, max_parts));
  if (ceil_div(num_shared, max_blocks) * num_spans - share < kMinSavedSpans) return std::min(num_tiles, max_blocks);
  params.num_shared_tiles = num_shared;
  params.spans_per_share = share;
  return num_tiles > num_shared ? max_blocks : ceil_div(num_shared * num_spans, share);
}

void launch(Queue& queue, const MatrixSpec& spec, ProductParams& params, int tile_rows, int num_blocks) {
  const bool has_usual_formats =
      queue.target().is_hopper && std::ranges::all_of(params.segments, is_usual, [](const ProductSegment& segment) {
        return segment.weights.format;
      });
  const ProductGeometry geometry{tile_rows, queue.target()};
  for (const ProductSegment& segment : params.segments) {
    if (segment.weights.num_bands == 0) continue;
    params.slot_bytes = std::max(params.slot_bytes, block_bytes(segment.weights.format));
  }
  const bool is_paired = num_blocks > queue.num_multiprocessors();
  const bool is_dense = params.experts.tiles == nullptr;
  const int budget_bytes =
      is_paired ? paired_shared_bytes(queue)
                : std::min(queue.max_shared_bytes(), geometry.is_light() ? kLightSharedBytes : kHeavySharedBytes);
  params.weights_offset = geometry.weights_offset(is_dense);
  params.num_slots = std::min(kMaxWeightSlots, (budget_bytes - params.weights_offset) / params.slot_bytes);
  // Taking the whole budget keeps further blocks off the multiprocessor, and so spreads each product evenly.
  queue.launch(queue.is_profiling() ? (params.num_down_bands > 0 ? "gate, up and " : "") + describe_product(spec) +
                                          ", tile " + std::to_string(tile_rows)
                                    : "product",
               kernel_for_at_least(kTileKernels, tile_rows).kernel(has_usual_formats),
               {static_cast<unsigned>(num_blocks), geometry.num_threads(), budget_bytes}, params);
}

// Weights are read once, and so are the rows of input and output.
KernelWork product_work(const MatrixSpec& spec, double num_rows, double num_copies = 1) {
  KernelWork work{.num_bytes = num_rows * (spec.num_inputs + spec.num_outputs()) * sizeof(__half)};
  for (const MatrixPart& part : spec.parts) {
    const int64_t num_values = int64_t{part.num_outputs} * spec.num_inputs;
    work.num_bytes += num_copies * static_cast<double>(dtype_bytes(part.type, num_values));
    work.num_flops += 2 * num_rows * static_cast<double>(num_values);
  }
  return work;
}

// Has a gated matrix's results stored in the order of its packed rows.
void leave_unmixed(ProductSegment& segment, int pass) {
  segment.epilogue = Epilogue::kStoreFloat;
  segment.first_output = pass * segment.weights.num_rows;
}

}  // namespace

std::string describe_product(const MatrixSpec& spec) {
  std::string name = spec.num_experts > 1 ? "experts " : "product ";
  name += std::to_string(spec.num_inputs) + " x " + std::to_string(spec.num_outputs()) + (spec.gated ? " gated " : " ");
  return name.append(dtype_info(spec.parts[0].type).name);
}

// It assumes that rows choose their experts uniformly.
KernelWork expert_work(const ExpertProduct& product, const ExpertsShape& shape, int num_rows) {
  const double idle_share = std::pow(1 - static_cast<double>(shape.num_used) / shape.num_experts, num_rows);
  const KernelWork routed =
      product_work(product.routed->spec(), num_rows * shape.num_used, shape.num_experts * (1 - idle_share));
  const KernelWork shared = product.shared != nullptr ? product_work(product.shared->spec(), num_rows) : KernelWork{};
  return {routed.num_bytes + shared.num_bytes, routed.num_flops + shared.num_flops};
}

// In two passes, the gate is stored, and then the up is applied to it.
int num_passes(const Matrix* matrix) {
  if (matrix == nullptr) return 0;
  return matrix->spec().gated && !packed(*matrix).is_interleaved() ? 2 : 1;
}

ProductSegment pass_segment(const Matrix& matrix, int pass, const float* bias) {
  const Epilogue epilogue = packed(matrix).is_interleaved() ? Epilogue::kGatePairs
                            : pass == 1                     ? Epilogue::kGateStored
                                                            : Epilogue::kStoreHalf;
  return {.weights = packed(matrix).segments()[pass].packed,
          .epilogue = epilogue,
          .num_inputs = matrix.spec().num_inputs,
          .activation = matrix.spec().activation,
          .bias_stride = num_passes(&matrix),
          .bias = bias != nullptr ? bias + pass : nullptr};
}

size_t product_mail_vectors(int max_rows, int num_multiprocessors) {
  const int tile_rows = kernel_for_at_least(kTileKernels, std::max(max_rows, 16)).num_rows;
  // A part for each block. Light blocks may come in twos.
  const size_t multiprocessor_rows = std::max(tile_rows, 2 * std::min(tile_rows, 64));
  return multiprocessor_rows * num_multiprocessors * kBandRows / 4;
}

void launch_product(StepContext& step, const Matrix& matrix, const float* bias, const void* input, int num_rows,
                    const ProductOutput& output) {
  const MatrixSpec& spec = matrix.spec();
  const int tile_rows = dense_tile_rows(num_rows, ceil_div(spec.num_outputs() * (spec.gated ? 2 : 1), kBandRows),
                                        *step.queue, step.tuning.tile_cost_rows);
  for (int pass = 0; pass < num_passes(&matrix); ++pass) {
    ProductParams params{.input = static_cast<const __half*>(input),
                         .input_row_bytes = spec.num_inputs * static_cast<int>(sizeof(__half))};
    if (step.queue->target().is_hopper) params.input_map = make_input_map(input, spec.num_inputs, num_rows, tile_rows);
    if (spec.gated) {
      params.segments[0] = pass_segment(matrix, pass);
      if (output.epilogue == Epilogue::kStoreFloat) leave_unmixed(params.segments[0], pass);
    } else {
      int first_output = output.first_column;
      ProductSegment* next = params.segments;
      for (const PackedMatrix::Segment& segment : packed(matrix).segments()) {
        *next = {segment.packed, output.epilogue, first_output, spec.num_inputs};
        next++->bias = bias != nullptr ? bias + first_output : nullptr;
        first_output += segment.packed.num_rows;
      }
    }
    for (const ProductSegment& segment : params.segments) params.num_bands += segment.weights.num_bands;
    params.output = output.data;
    params.output_stride = output.stride;
    params.num_rows = num_rows;
    params.num_row_tiles = ceil_div(num_rows, tile_rows);
    params.row_tiles_together = std::max(1, (step.tuning.cached_input_mib << 20) / (tile_rows * spec.num_inputs * 2));
    params.part_mail = step.part_mail;
    const bool is_large = packed(matrix).num_bytes() >> 20U >= static_cast<size_t>(step.tuning.paired_matrix_mib);
    const int max_blocks = max_blocks_for(*step.queue, tile_rows, is_large);
    const int num_blocks = share_tiles(params, tile_rows, max_blocks);
    if (num_passes(&matrix) == 1 && step.chain->try_add_product(spec, params, product_work(spec, num_rows))) return;
    if (pass == 0) step.queue->note_work(product_work(spec, num_rows));
    launch(*step.queue, spec, params, tile_rows, num_blocks);
  }
}

// Room for somewhat more pairs than an expert gets on average, so that most experts' weights are read once.
int expert_tile_rows(const StepContext& step, const ExpertsShape& shape) {
  const int num_rows = step.sizes.num_rows;
  const int mean_pairs = ceil_div(num_rows * shape.num_used, shape.num_experts);
  const int usual_rows = mean_pairs + std::max(mean_pairs / 4, std::min(mean_pairs / 2 + 6, 16));
  const int wanted_rows = std::min(num_rows, usual_rows * step.tuning.expert_rows_percent / 100);
  return kernel_for_at_least(kernels_for(step.queue->target()), wanted_rows).num_rows;
}

namespace {

// Returns the number of bands of the larger.
int set_expert_segments(const ExpertProduct& product, int pass, ProductSegment* segments) {
  int num_bands = 0;
  for (const Matrix* matrix : {product.routed, product.shared}) {
    if (pass < num_passes(matrix))
      *segments = pass_segment(*matrix, pass, matrix == product.routed ? product.bias : nullptr);
    if (product.unmixed != nullptr) leave_unmixed(*segments, pass);
    num_bands = std::max(num_bands, segments++->weights.num_bands);
  }
  return num_bands;
}

ProductParams expert_params(const ExpertProduct& product, int pass, const ExpertWork& work) {
  ProductParams params{};
  params.num_bands = set_expert_segments(product, pass, params.segments);
  params.output = product.unmixed != nullptr ? static_cast<void*>(product.unmixed) : product.output;
  params.output_stride = product.output_stride * (product.unmixed != nullptr ? 2 : 1);
  params.experts = work;
  params.input = product.input;
  params.input_row_bytes = product.input_stride * static_cast<int>(sizeof(__half));
  params.input_rows = product.input_rows;
  return params;
}

int num_expert_blocks(const StepContext& step, const ProductParams& params, int tile_rows) {
  const int max_tiles = step.sizes.num_rows * (step.limits.experts.value().num_used + 1) * params.num_bands;
  return max_blocks_for(*step.queue, tile_rows, max_tiles > step.queue->num_multiprocessors());
}

int num_passes(const ExpertProduct& product) {
  return std::max(cuda::num_passes(product.routed), cuda::num_passes(product.shared));
}

}  // namespace

void launch_expert_product(StepContext& step, const ExpertProduct& product, const ExpertWork& work, int tile_rows) {
  step.queue->note_work(expert_work(product, step.limits.experts.value(), step.sizes.num_rows));
  for (int pass = 0; pass < num_passes(product); ++pass) {
    ProductParams params = expert_params(product, pass, work);
    launch(*step.queue, product.routed->spec(), params, tile_rows, num_expert_blocks(step, params, tile_rows));
  }
}

void launch_expert_products(StepContext& step, const ExpertProduct& gate_up, const ExpertProduct& down,
                            const ExpertWork& work, int tile_rows) {
  if (!step.queue->lets_blocks_wait() || num_passes(gate_up) > 1 || !ProductGeometry{tile_rows}.is_light()) {
    launch_expert_product(step, gate_up, work, tile_rows);
    launch_expert_product(step, down, work, tile_rows);
    return;
  }
  ProductParams params = expert_params(gate_up, 0, work);
  params.num_down_bands = set_expert_segments(down, 0, params.segments + kDownSegment);
  params.down_output = down.output;
  params.down_stride = down.output_stride;
  const ExpertsShape& shape = step.limits.experts.value();
  const KernelWork first = expert_work(gate_up, shape, step.sizes.num_rows);
  const KernelWork second = expert_work(down, shape, step.sizes.num_rows);
  step.queue->note_work({first.num_bytes + second.num_bytes, first.num_flops + second.num_flops});
  launch(*step.queue, down.routed->spec(), params, tile_rows, num_expert_blocks(step, params, tile_rows));
}

}  // namespace outrider::kernels::cuda
