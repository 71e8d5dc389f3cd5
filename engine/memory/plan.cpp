#include "engine/memory/plan.h"

#include <algorithm>
#include <utility>

#include "engine/concat.h"
#include "engine/memory/buffer.h"

namespace outrider::engine {
namespace {

constexpr int kDefaultSequences = 4;
constexpr int kGpuRowTile = 256;
constexpr int kMaxVerifiedRows = 256;  // past this, products are bound by arithmetic and drafts cannot pay
constexpr int kMinOutputs = 64;        // the prompt tokens that a step can score
constexpr int kSnapshotsPerSequence = 8;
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
      layout.matrix_offsets.push_back(
          append(layout.num_bytes, matrix.borrowed ? 0 : backend.matrix_bytes(matrix.spec)));
    } catch (const kernels::BackendError& error) {
      throw kernels::BackendError(concat("tensor ", matrix.parts.front().tensor, ": ", error.what()));
    }
  }
  for (const VectorSource& vector : model.vectors) {
    layout.vector_offsets.push_back(append(layout.num_bytes, vector.num_values * sizeof(float)));
  }
  return layout;
}

// The most values that a row holds in each buffer.
struct RowWidths {
  int projected = 0;
  int mixed = 0;
  int keys_values = 0;

  void fit(const ModelDescription& model) {
    for (const LayerDescription& layer : model.layers) {
      const auto widen = [&](const auto& mixer) {
        projected = std::max(projected, mixer.shape.input_width());
        mixed = std::max(mixed, mixer.shape.output_width());
      };
      std::visit(widen, layer.mixer);
      if (const auto* block = std::get_if<AttentionBlock>(&layer.mixer); block != nullptr && block->keys_values) {
        keys_values = std::max(keys_values, model.spec(block->keys_values->matrix).num_outputs());
      }
      if (const auto* dense = std::get_if<DenseBlock>(&layer.feed_forward)) {
        projected = std::max(projected, model.spec(dense->gate_up.matrix).num_outputs());
      }
    }
  }
};

ActivationsLayout lay_out_activations(const ModelDescription& model, const DraftNeeds& draft,
                                      const kernels::StepLimits& limits, DType type) {
  RowWidths widths;
  widths.fit(model);
  if (draft.network != nullptr) {
    widths.fit(*draft.network);
    widths.mixed = std::max(widths.mixed, model.width);  // a drafter may park a row of the stream there
  }
  const int64_t num_rows = limits.max_rows;
  ActivationsLayout layout;
  layout.residual = append(layout.num_bytes, dtype_bytes(DType::kF32, num_rows * model.width));
  layout.normed = append(layout.num_bytes, dtype_bytes(type, num_rows * model.width));
  layout.projected = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.projected));
  layout.mixed = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.mixed));
  layout.keys_values = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.keys_values));
  layout.logits = append(layout.num_bytes, dtype_bytes(DType::kF32, int64_t{limits.max_outputs} * model.vocab_size));
  return layout;
}

int max_matrix_inputs(const ModelDescription& model) {
  int result = 0;
  for (const MatrixSource& matrix : model.matrices) result = std::max(result, matrix.spec.num_inputs);
  return result;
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

  return {.max_rows = max_rows,
          .max_runs = max_runs,
          .max_outputs = std::max(max_runs, std::min(max_rows, kMinOutputs)),
          .max_context_tokens = context_tokens,
          .max_matrix_inputs = max_matrix_inputs(model),
          .vocab_size = model.vocab_size,
          .attention = model.attention,
          .delta_net = model.delta_net,
          .experts = model.experts};
}

// Widens the limits for verification and for the drafter's passes, and returns the most drafts that they allow.
int make_room_for_drafts(kernels::StepLimits& limits, const DraftNeeds& draft) {
  const int max_drafts = std::min({draft.max_drafts, kernels::kMaxDrafts, limits.max_rows - 1});
  limits.max_outputs =
      std::max(limits.max_outputs, std::min({kMaxVerifiedRows, limits.max_rows, limits.max_runs * (1 + max_drafts)}));
  if (limits.delta_net) limits.delta_net->max_drafts = max_drafts;
  if (draft.network != nullptr) {
    limits.max_matrix_inputs = std::max(limits.max_matrix_inputs, max_matrix_inputs(*draft.network));
    limits.draft_attention = draft.network->attention;
  }
  return max_drafts;
}

void lay_out_drafter(Plan& plan, const DraftNeeds& draft, const kernels::Backend& backend) {
  const ModelDescription& network = *draft.network;
  const DType type = backend.activation_type();
  DraftsLayout& layout = plan.drafts;
  layout.weights = lay_out_weights(network, backend);
  layout.features = append(layout.num_bytes, dtype_bytes(type, int64_t{plan.limits.max_rows} * draft.feature_width));
  layout.token_ids = append(layout.num_bytes, draft.num_token_ids * sizeof(TokenId));
  plan.pages.num_draft_layers = network.num_attention_layers;
  plan.pages.draft_layer_bytes = network.attention ? backend.kv_page_bytes(*network.attention) : 0;
  if (draft.remembers_rows) {
    plan.slots.num_draft_layers = 1;
    plan.slots.draft_layer_bytes =
        round_up(dtype_bytes(type, int64_t{kernels::kInvariantRows} * network.width), kAlignmentBytes);
  }
}

Plan plan_with_context(const ModelDescription& model, const DraftNeeds& draft, const config::EngineSettings& settings,
                       const kernels::Backend& backend, int context_tokens) {
  const bool is_gpu = backend.info().backend == "cuda";
  const int step_rows = !is_gpu ? kCpuStepRows : model.experts ? kGpuExpertStepRows : kGpuStepRows;
  kernels::StepLimits limits = choose_limits(model, settings, context_tokens, step_rows);
  const int max_drafts = make_room_for_drafts(limits, draft);
  Plan plan{.limits = limits,
            .row_tile = is_gpu ? kGpuRowTile : 1,
            .weights = lay_out_weights(model, backend),
            .activations = lay_out_activations(model, draft, limits, backend.activation_type()),
            .workspace = backend.workspace_bytes(limits),
            .pages = {pages_for(context_tokens), model.num_attention_layers,
                      model.attention ? backend.kv_page_bytes(*model.attention) : 0},
            .slots = {limits.max_runs, model.num_delta_net_layers,
                      limits.delta_net ? backend.delta_state_bytes(*limits.delta_net) : 0},
            .drafts = {.max_drafts = max_drafts}};
  if (draft.network != nullptr) lay_out_drafter(plan, draft, backend);
  plan.snapshots = plan.slots;
  const int num_snapshots = limits.max_runs * settings.memory.snapshots_per_sequence.value_or(kSnapshotsPerSequence);
  plan.snapshots.num_items = plan.slots.item_bytes() > 0 ? num_snapshots : 0;
  return plan;
}

[[noreturn]] void refuse(const Plan& plan, size_t free_bytes, int fitting_tokens) {
  const auto mebibytes = [](size_t num_bytes) { return round_up(num_bytes, kMebibyte) / kMebibyte; };
  const size_t needed_bytes = plan.device_bytes() + kDriverReserveBytes;
  const size_t drafts_bytes = plan.drafts.device_bytes();
  throw SettingsError(
      concat("with -c ", plan.limits.max_context_tokens, " and -np ", plan.limits.max_runs, " the model needs ",
             mebibytes(needed_bytes), " MiB on the GPU (weights ", mebibytes(plan.weights.num_bytes), ", KV cache ",
             mebibytes(plan.pages.num_bytes()), ", recurrent state ", mebibytes(plan.slots.num_bytes()),
             drafts_bytes > 0 ? concat(", drafts ", mebibytes(drafts_bytes)) : "", "), which is ",
             mebibytes(needed_bytes - free_bytes), " MiB more than is free; ",
             fitting_tokens > 0 ? concat("-c ", fitting_tokens, " would fit")
                                : "lower -np or -ub, use a smaller model, or run on the CPU with -ngl 0"));
}

}  // namespace

size_t DraftsLayout::device_bytes() const { return charged_bytes(weights.num_bytes) + charged_bytes(num_bytes); }

size_t Plan::device_bytes() const {
  return charged_bytes(weights.num_bytes) + charged_bytes(activations.num_bytes) + charged_bytes(workspace.device) +
         charged_bytes(pages.num_bytes()) + charged_bytes(slots.num_bytes()) + drafts.device_bytes();
}

Plan make_plan(const ModelDescription& model, const config::EngineSettings& settings, const kernels::Backend& backend,
               std::optional<size_t> free_bytes, const DraftNeeds& draft) {
  const bool is_default_context = settings.context_tokens == 0;
  const int wanted_tokens = is_default_context ? model.trained_context_tokens : settings.context_tokens;
  if (wanted_tokens < 2 || wanted_tokens > kMaxContextTokens) {
    throw SettingsError(concat("-c is ", wanted_tokens, ", but must be from 2 to ", kMaxContextTokens));
  }
  const auto plan_for = [&](int num_tokens) { return plan_with_context(model, draft, settings, backend, num_tokens); };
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
