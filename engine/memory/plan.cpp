#include "engine/memory/plan.h"

#include <algorithm>
#include <utility>

#include "engine/adapters/adapter_set.h"
#include "engine/concat.h"
#include "engine/memory/buffer.h"

namespace outrider::engine {
namespace {

constexpr int kGpuRowTile = 256;
constexpr int kMaxVerifiedRows = 256;  // past this, products are bound by arithmetic and drafts cannot pay
constexpr int kMinOutputs = 64;        // the prompt tokens that a step can score
constexpr size_t kAlignmentBytes = 256;

// Returns the offset of `num_bytes` more at the end of a buffer.
size_t append(size_t& total_bytes, size_t num_bytes) {
  return std::exchange(total_bytes, total_bytes + round_up(num_bytes, kAlignmentBytes));
}

size_t source_bytes(const kernels::MatrixSpec& spec) {
  size_t num_bytes = 0;
  for (const kernels::MatrixPart& part : spec.parts) {
    num_bytes += dtype_bytes(part.type, int64_t{spec.num_inputs} * part.num_outputs * spec.num_experts);
  }
  return num_bytes;
}

std::vector<PlacedMatrix> size_matrices(const ModelDescription& model, const kernels::Sizer& sizer) {
  std::vector<PlacedMatrix> matrices;
  for (size_t i = 0; i < model.matrices.size(); ++i) {
    const MatrixSource& matrix = model.matrices[i];
    if (matrix.borrowed) continue;
    try {
      matrices.push_back({MatrixId{i}, sizer.matrix_bytes(matrix.spec), source_bytes(matrix.spec)});
    } catch (const kernels::BackendError& error) {
      throw kernels::BackendError(concat("tensor ", matrix.parts.front().tensor, ": ", error.what()));
    }
    if (!model.adapters) continue;
    matrices.back().num_bytes += model.adapters->device_bytes(MatrixId{i}, sizer.activation_type());
    matrices.back().source_bytes += model.adapters->source_bytes(MatrixId{i}, sizer.activation_type());
  }
  std::ranges::stable_sort(matrices, std::greater(), &PlacedMatrix::source_bytes);
  return matrices;
}

WeightsLayout lay_out_weights(const ModelDescription& model, std::vector<PlacedMatrix> matrices) {
  WeightsLayout layout{.matrices = std::move(matrices)};
  for (const VectorSource& vector : model.vectors) {
    layout.vector_offsets.push_back(append(layout.num_bytes, vector.num_values * sizeof(float)));
  }
  for (PlacedMatrix& matrix : layout.matrices) matrix.offset = append(layout.num_bytes, matrix.num_bytes);
  return layout;
}

// The most values that a row holds in each buffer.
struct RowWidths {
  int projected = 0;
  int mixed = 0;
  int keys_values = 0;
  int branches = 0;
  int layer_inputs = 0;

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
      const auto* dense = std::get_if<DenseBlock>(&layer.feed_forward);
      if (const auto* experts = std::get_if<ExpertsBlock>(&layer.feed_forward); experts != nullptr && experts->branch) {
        dense = &experts->branch->dense;
        branches = std::max(branches, model.width);
        mixed = std::max(mixed, model.width);
      }
      if (dense != nullptr) projected = std::max(projected, model.spec(dense->gate_up.matrix).num_outputs());
    }
    if (const auto& inputs = model.layer_inputs) {
      layer_inputs = model.spec(inputs->table).num_inputs;
      projected = std::max(projected, inputs->slice_width);
      mixed = std::max(mixed, model.width);
    }
  }
};

ActivationsLayout lay_out_activations(const ModelDescription& model, const DraftNeeds& draft, int64_t num_rows,
                                      int64_t num_outputs, DType type) {
  RowWidths widths;
  widths.fit(model);
  if (draft.network != nullptr) {
    widths.fit(*draft.network);
    widths.mixed = std::max(widths.mixed, model.width);  // a drafter may park a row of the stream there
  }
  ActivationsLayout layout;
  layout.residual = append(layout.num_bytes, dtype_bytes(DType::kF32, num_rows * model.width));
  layout.normed = append(layout.num_bytes, dtype_bytes(type, num_rows * model.width));
  layout.projected = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.projected));
  layout.mixed = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.mixed));
  layout.keys_values = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.keys_values));
  layout.logits = append(layout.num_bytes, dtype_bytes(DType::kF32, num_outputs * model.vocab_size));
  layout.branches = append(layout.num_bytes, dtype_bytes(DType::kF32, num_rows * widths.branches));
  layout.layer_inputs = append(layout.num_bytes, dtype_bytes(type, num_rows * widths.layer_inputs));
  return layout;
}

int max_matrix_inputs(const ModelDescription& model) {
  int result = 0;
  for (const MatrixSource& matrix : model.matrices) result = std::max(result, matrix.spec.num_inputs);
  return result;
}

int norm_branch_width(const ModelDescription& model) {
  const auto changes_branches = [](const LayerDescription& layer) {
    return layer.mixer_output_norm || layer.feed_forward_output_norm || layer.layer_input || layer.scale;
  };
  return model.embedding_gain != 1 || std::ranges::any_of(model.layers, changes_branches) ? model.width : 0;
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
    limits.draft_ring_attention = draft.network->ring_attention;
    limits.norm_branch_width = std::max(limits.norm_branch_width, norm_branch_width(*draft.network));
  }
  return max_drafts;
}

}  // namespace

size_t DraftsLayout::device_bytes() const { return charged_bytes(weights.num_bytes) + charged_bytes(num_bytes); }

Planner::Planner(const ModelDescription& model, DraftNeeds draft, const config::EngineSettings& settings,
                 const kernels::Sizer* gpu, const kernels::Sizer& cpu, size_t scratch_bytes, size_t min_driver_bytes)
    : model_(model),
      draft_(std::move(draft)),
      settings_(settings),
      gpu_(gpu),
      cpu_(cpu),
      scratch_bytes_(scratch_bytes),
      min_driver_bytes_(min_driver_bytes),
      matrix_stages_(stages_of_matrices(model)),
      gpu_matrices_(gpu != nullptr ? size_matrices(model, *gpu) : std::vector<PlacedMatrix>()),
      cpu_matrices_(size_matrices(model, cpu)) {}

Plan Planner::lay_out(const Choice& choice) const {
  Plan plan{.uses_gpu = choice.num_gpu_layers > 0, .placement = place(choice), .scratch_bytes = scratch_bytes_};
  const kernels::Sizer& main = plan.uses_gpu ? *gpu_ : cpu_;
  const auto weights_on = [&](Site site, std::vector<PlacedMatrix> matrices) {
    std::erase_if(matrices, [&](const PlacedMatrix& matrix) {
      return plan.placement.site_of(model_, matrix_stages_[static_cast<size_t>(matrix.id)]) != site;
    });
    return lay_out_weights(model_, std::move(matrices));
  };
  kernels::StepLimits& limits = plan.limits;
  limits = choose_limits(choice, plan.placement);
  if (model_.adapters) model_.adapters->widen(limits);
  plan.drafts.max_drafts = make_room_for_drafts(limits, draft_);
  if (model_.encoder) limits.max_outputs = 1;  // only rehearsals have logits
  plan.row_tile = plan.uses_gpu && !plan.placement.is_split() && !model_.encoder ? kGpuRowTile : 1;
  plan.max_shared_rows = model_.experts || settings_.micro_batch_tokens > 0 ? 0 : kGpuSharedDenseRows;
  plan.rank_head_bytes = model_.rank_head ? model_.rank_head->num_bytes() : 0;
  plan.weights = weights_on(Site::kMain, plan.uses_gpu ? gpu_matrices_ : cpu_matrices_);
  plan.activations = lay_out_activations(model_, draft_, limits.max_rows, limits.max_outputs, main.activation_type());
  plan.workspace = main.workspace_bytes(limits);
  if (plan.uses_gpu) plan.workspace.driver.device = std::max(plan.workspace.driver.device, min_driver_bytes_);
  if (plan.placement.is_split()) {
    plan.host = {weights_on(Site::kHost, cpu_matrices_),
                 lay_out_activations(model_, {}, limits.max_rows, 0, cpu_.activation_type()),
                 cpu_.workspace_bytes(limits).device};
  }
  lay_out_pools(plan, main);
  if (draft_.network != nullptr) lay_out_drafter(plan, main);
  if (draft_.host_bytes) plan.drafts.host_bytes = draft_.host_bytes(limits);
  plan.snapshots = plan.slots;
  plan.snapshots.num_items = plan.slots.item_bytes() + plan.slots.host_item_bytes() > 0 ? choice.num_snapshots : 0;
  return plan;
}

Placement Planner::place(const Choice& choice) const {
  if (choice.num_gpu_layers == 0) return {};
  const int num_layers = static_cast<int>(model_.layers.size());
  Placement placement{num_layers - choice.num_gpu_layers,
                      model_.experts ? std::min(choice.num_cpu_expert_layers, num_layers) : 0};
  // A drafter's network looks up tokens that only the GPU knows.
  const bool host_can_look_up = placement.is_split() && draft_.network == nullptr;
  placement.embeds_on_host = host_can_look_up && model_.embedding != model_.head.matrix;
  placement.makes_layer_inputs_on_host = host_can_look_up && model_.layer_inputs;
  return placement;
}

kernels::StepLimits Planner::choose_limits(const Choice& choice, const Placement& placement) const {
  int default_rows = kGpuStepRows;
  if (placement.is_split()) default_rows = kHostExpertStepRows;
  if (placement.num_host_layers > 0 || choice.num_gpu_layers == 0) default_rows = kCpuStepRows;
  if (choice.max_step_rows > 0) default_rows = std::min(default_rows, choice.max_step_rows);
  if (model_.encoder) default_rows = std::max(default_rows, model_.trained_context_tokens);  // an input is one run

  // Every running sequence holds a page, and gets a row in every step.
  const int num_pages = pages_for(choice.context_tokens);
  const int wanted_runs = std::min(choice.max_sequences, num_pages);
  int max_rows = settings_.micro_batch_tokens > 0 ? settings_.micro_batch_tokens : std::max(default_rows, wanted_runs);
  if (settings_.batch_tokens > 0) max_rows = std::min(max_rows, settings_.batch_tokens);
  max_rows = std::min(max_rows, num_pages * kernels::kPageTokens);
  const int max_runs = std::min(wanted_runs, max_rows);

  return {.max_rows = max_rows,
          .max_runs = max_runs,
          .max_outputs = std::max(max_runs, std::min(max_rows, kMinOutputs)),
          .max_context_tokens = choice.context_tokens,
          .max_matrix_inputs = max_matrix_inputs(model_),
          .vocab_size = model_.vocab_size,
          .attention = model_.attention,
          .delta_net = model_.delta_net,
          .experts = model_.experts,
          .ring_attention = model_.ring_attention,
          .norm_branch_width = norm_branch_width(model_)};
}

void Planner::lay_out_pools(Plan& plan, const kernels::Sizer& main) const {
  plan.pages.num_items = pages_for(plan.limits.max_context_tokens);
  plan.slots.num_items = plan.limits.max_runs;
  for (int layer = 0; layer < std::ssize(model_.layers); ++layer) {
    const auto* attention = std::get_if<AttentionBlock>(&model_.layers[layer].mixer);
    if (attention != nullptr && attention->reads_only) continue;
    PoolLayout& pool = attention != nullptr && !attention->has_ring() ? plan.pages : plan.slots;
    ++(layer < plan.placement.num_host_layers ? pool.num_host_layers : pool.num_layers);
  }
  if (const auto& shape = plan.limits.attention) {
    plan.pages.layer_bytes = main.kv_page_bytes(*shape);
    plan.pages.host_layer_bytes = cpu_.kv_page_bytes(*shape);
  }
  if (const auto& shape = plan.limits.delta_net) {
    plan.slots.layer_bytes = main.delta_state_bytes(*shape);
    plan.slots.host_layer_bytes = cpu_.delta_state_bytes(*shape);
  }
  if (const auto& shape = plan.limits.ring_attention) {
    plan.slots.layer_bytes = kernels::ring_pages(*shape) * main.kv_page_bytes(*shape);
    plan.slots.host_layer_bytes = kernels::ring_pages(*shape) * cpu_.kv_page_bytes(*shape);
    plan.slots.holds_rings = true;
  }
}

void Planner::lay_out_drafter(Plan& plan, const kernels::Sizer& main) const {
  const ModelDescription& network = *draft_.network;
  const DType type = main.activation_type();
  DraftsLayout& layout = plan.drafts;
  layout.weights = lay_out_weights(network, size_matrices(network, main));
  layout.features = append(layout.num_bytes, dtype_bytes(type, int64_t{plan.limits.max_rows} * draft_.feature_width));
  layout.token_ids = append(layout.num_bytes, draft_.num_token_ids * sizeof(TokenId));
  plan.pages.num_draft_layers = network.num_attention_layers;
  plan.pages.draft_layer_bytes = network.attention ? main.kv_page_bytes(*network.attention) : 0;
  if (draft_.remembers_rows) {
    plan.slots.num_draft_layers = 1;
    plan.slots.draft_layer_bytes =
        round_up(dtype_bytes(type, int64_t{kernels::kInvariantRows} * model_.width), kAlignmentBytes);
  }
}

}  // namespace outrider::engine
