#include "engine/memory/plan.h"

#include <algorithm>
#include <utility>

#include "engine/concat.h"
#include "engine/memory/buffer.h"

namespace outrider::engine {
namespace {

constexpr int kDefaultSequences = 4;
constexpr int kGpuRowTile = 256;
constexpr int kMaxContextTokens = 1 << 26;
constexpr int kMinFittedContextTokens = 1024;  // with less, a refusal serves the operator better
constexpr size_t kAlignmentBytes = 256;
constexpr size_t kMebibyte = size_t{1} << 20U;

// Returns the offset of `num_bytes` more at the end of a buffer.
size_t append(size_t& total_bytes, size_t num_bytes) {
  return std::exchange(total_bytes, total_bytes + round_up(num_bytes, kAlignmentBytes));
}

WeightsLayout lay_out_weights(const ModelDescription& model, const kernels::Backend& backend) {
  WeightsLayout layout;
  for (const MatrixSource& matrix : model.matrices) {
    try {
      layout.matrix_offsets.push_back(append(layout.num_bytes, backend.matrix_bytes(matrix.spec)));
    } catch (const kernels::BackendError& error) {
      throw kernels::BackendError(concat("tensor ", matrix.parts.front().tensor, ": ", error.what()));
    }
  }
  for (const VectorSource& vector : model.vectors) {
    layout.vector_offsets.push_back(append(layout.num_bytes, vector.num_values * sizeof(float)));
  }
  return layout;
}

ActivationsLayout lay_out_activations(const ModelDescription& model, const kernels::StepLimits& limits, DType type) {
  int projected_width = 0;
  int mixed_width = 0;
  for (const LayerDescription& layer : model.layers) {
    const auto widen = [&](const auto& mixer) {
      projected_width = std::max(projected_width, mixer.shape.input_width());
      mixed_width = std::max(mixed_width, mixer.shape.output_width());
    };
    std::visit(widen, layer.mixer);
    if (const auto* dense = std::get_if<DenseBlock>(&layer.feed_forward)) {
      projected_width = std::max(projected_width, model.spec(dense->gate_up.matrix).num_outputs());
    }
  }
  const int64_t num_rows = limits.max_rows;
  ActivationsLayout layout;
  layout.residual = append(layout.num_bytes, dtype_bytes(DType::kF32, num_rows * model.width));
  layout.normed = append(layout.num_bytes, dtype_bytes(type, num_rows * model.width));
  layout.projected = append(layout.num_bytes, dtype_bytes(type, num_rows * projected_width));
  layout.mixed = append(layout.num_bytes, dtype_bytes(type, num_rows * mixed_width));
  layout.logits = append(layout.num_bytes, dtype_bytes(DType::kF32, int64_t{limits.max_outputs} * model.vocab_size));
  return layout;
}

kernels::StepLimits choose_limits(const ModelDescription& model, const config::EngineSettings& settings,
                                  int context_tokens, int default_rows) {
  // Every running sequence holds a page, and gets a row in every step.
  const int num_pages = pages_for(context_tokens);
  const int wanted_runs = std::min(settings.max_sequences > 0 ? settings.max_sequences : kDefaultSequences, num_pages);
  int max_rows = settings.micro_batch_tokens > 0 ? settings.micro_batch_tokens : std::max(default_rows, wanted_runs);
  if (settings.batch_tokens > 0) max_rows = std::min(max_rows, settings.batch_tokens);
  max_rows = std::min(max_rows, num_pages * kernels::kPageTokens);
  const int max_runs = std::min(wanted_runs, max_rows);

  int max_matrix_inputs = 0;
  for (const MatrixSource& matrix : model.matrices) {
    max_matrix_inputs = std::max(max_matrix_inputs, matrix.spec.num_inputs);
  }
  return {.max_rows = max_rows,
          .max_runs = max_runs,
          .max_outputs = max_runs,
          .max_context_tokens = context_tokens,
          .max_matrix_inputs = max_matrix_inputs,
          .vocab_size = model.vocab_size,
          .attention = model.attention,
          .delta_net = model.delta_net,
          .experts = model.experts};
}

Plan plan_with_context(const ModelDescription& model, const config::EngineSettings& settings,
                       const kernels::Backend& backend, int context_tokens) {
  const bool is_gpu = backend.info().backend == "cuda";
  const kernels::StepLimits limits =
      choose_limits(model, settings, context_tokens, is_gpu ? kGpuStepRows : kCpuStepRows);
  return {.limits = limits,
          .row_tile = is_gpu ? kGpuRowTile : 1,
          .weights = lay_out_weights(model, backend),
          .activations = lay_out_activations(model, limits, backend.activation_type()),
          .workspace = backend.workspace_bytes(limits),
          .pages = {pages_for(context_tokens), model.num_attention_layers,
                    model.attention ? backend.kv_page_bytes(*model.attention) : 0},
          .slots = {limits.max_runs, model.num_delta_net_layers,
                    model.delta_net ? backend.delta_state_bytes(*model.delta_net) : 0}};
}

[[noreturn]] void refuse(const Plan& plan, size_t free_bytes, int fitting_tokens) {
  const auto mebibytes = [](size_t num_bytes) { return round_up(num_bytes, kMebibyte) / kMebibyte; };
  const size_t needed_bytes = plan.device_bytes() + kDriverReserveBytes;
  throw SettingsError(
      concat("with -c ", plan.limits.max_context_tokens, " and -np ", plan.limits.max_runs, " the model needs ",
             mebibytes(needed_bytes), " MiB on the GPU (weights ", mebibytes(plan.weights.num_bytes), ", KV cache ",
             mebibytes(plan.pages.num_bytes()), ", recurrent state ", mebibytes(plan.slots.num_bytes()), "), which is ",
             mebibytes(needed_bytes - free_bytes), " MiB more than is free; ",
             fitting_tokens > 0 ? concat("-c ", fitting_tokens, " would fit")
                                : "lower -np or -ub, use a smaller model, or run on the CPU with -ngl 0"));
}

}  // namespace

size_t Plan::device_bytes() const {
  return charged_bytes(weights.num_bytes) + charged_bytes(activations.num_bytes) + charged_bytes(workspace.device) +
         charged_bytes(pages.num_bytes()) + charged_bytes(slots.num_bytes());
}

Plan make_plan(const ModelDescription& model, const config::EngineSettings& settings, const kernels::Backend& backend,
               std::optional<size_t> free_bytes) {
  const bool is_default_context = settings.context_tokens == 0;
  const int wanted_tokens = is_default_context ? model.trained_context_tokens : settings.context_tokens;
  if (wanted_tokens < 2 || wanted_tokens > kMaxContextTokens) {
    throw SettingsError(concat("-c is ", wanted_tokens, ", but must be from 2 to ", kMaxContextTokens));
  }
  const auto plan_for = [&](int num_tokens) { return plan_with_context(model, settings, backend, num_tokens); };
  const auto fits = [&](const Plan& plan) {
    return !free_bytes || plan.device_bytes() + kDriverReserveBytes <= *free_bytes;
  };
  Plan wanted = plan_for(wanted_tokens);
  if (fits(wanted)) return wanted;

  int fitting_pages = 0;
  for (int too_many_pages = pages_for(wanted_tokens); too_many_pages - fitting_pages > 1;) {
    const int middle = (fitting_pages + too_many_pages) / 2;
    (fits(plan_for(middle * kernels::kPageTokens)) ? fitting_pages : too_many_pages) = middle;
  }
  const int fitting_tokens = fitting_pages * kernels::kPageTokens;
  if (!is_default_context) refuse(wanted, *free_bytes, fitting_tokens);
  if (fitting_tokens < kMinFittedContextTokens) {
    refuse(plan_for(std::min(wanted_tokens, kMinFittedContextTokens)), *free_bytes, fitting_tokens);
  }
  return plan_for(fitting_tokens);
}

}  // namespace outrider::engine
