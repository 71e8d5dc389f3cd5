#include "engine/loaded_model.h"

#include <malloc.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "engine/concat.h"
#include "engine/forecast.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/rehearsal.h"

namespace outrider::engine {
namespace {

std::string file_type_name(const ModelFile& file) {
  // The recipes of general.file_type that mix types; any other file goes by the type that holds the most values.
  static const std::map<int64_t, std::string> kRecipes{
      {10, "Q2_K"},   {11, "Q3_K_S"}, {12, "Q3_K_M"},  {13, "Q3_K_L"},   {14, "Q4_K_S"},
      {15, "Q4_K_M"}, {16, "Q5_K_S"}, {17, "Q5_K_M"},  {19, "IQ2_XXS"},  {20, "IQ2_XS"},
      {21, "Q2_K_S"}, {22, "IQ3_XS"}, {23, "IQ3_XXS"}, {26, "IQ3_S"},    {27, "IQ3_M"},
      {28, "IQ2_S"},  {29, "IQ2_M"},  {30, "IQ4_XS"},  {38, "MXFP4_MOE"}};
  const auto recipe = kRecipes.find(file.metadata().integer("general.file_type").value_or(-1));
  if (recipe != kRecipes.end()) return recipe->second;
  std::map<DType, int64_t> num_values;
  for (const TensorInfo& tensor : file.tensors()) num_values[tensor.type] += count_values(tensor);
  const auto commonest = std::ranges::max_element(num_values, {}, [](const auto& entry) { return entry.second; });
  return std::string(dtype_info(commonest->first).name);
}

// All that the header alone can tell.
ModelInfo read_info(const ModelFile& file, const ModelDescription& model, const Tokenizer& tokenizer) {
  ModelInfo info{.architecture = model.architecture,
                 .name = file.metadata().text("general.name").value_or(file.path().stem().string()),
                 .file_type = file_type_name(file),
                 .chat_template = file.metadata().text("tokenizer.chat_template").value_or(""),
                 .tool_chat_template = file.metadata().text("tokenizer.chat_template.tool_use").value_or(""),
                 .vocab_size = model.vocab_size,
                 .width = model.width,
                 .trained_context_tokens = model.trained_context_tokens,
                 .is_encoder = model.encoder.has_value(),
                 .pooling = model.pooling,
                 .rerank_template = read_rerank_template(file.metadata(), model, tokenizer)};
  for (const TensorInfo& tensor : file.tensors()) {
    info.num_parameters += count_values(tensor);
    info.file_bytes += tensor.num_bytes;
  }
  return info;
}

std::string device_name(const kernels::Backend& backend) {
  const kernels::DeviceInfo device = backend.info();
  return concat(device.pool == "host" ? device.backend : device.pool, " (", device.name, ")");
}

kernels::Backend& prepared(kernels::Backend& backend, const kernels::StepLimits& limits, const Buffer& workspace) {
  backend.prepare(limits, workspace.data());
  return backend;
}

// `bytes_before` is what earlier sites have loaded.
WeightsOptions weights_options(const Deployment& deployment, const LoadOptions& options, size_t bytes_before) {
  WeightsOptions result{.drops_page_cache = deployment.has_unified_pool() && deployment.fit.plan.uses_gpu};
  if (!options.on_progress) return result;
  const Plan& plan = deployment.fit.plan;
  const auto total_bytes = static_cast<double>(plan.weights.num_bytes + plan.host.weights.num_bytes);
  result.on_loaded = [&options, total_bytes, bytes_before](const PlacedMatrix& matrix) {
    options.on_progress(static_cast<double>(bytes_before + matrix.offset + matrix.num_bytes) / total_bytes);
  };
  return result;
}

void log_outcome(const LoadedModel& model, const config::EngineSettings& settings, double seconds) {
  const ModelInfo& info = model.info;
  const Plan& plan = model.plan;
  if (const std::string& sacrifice = model.deployment.fit.sacrifice; !sacrifice.empty()) {
    spdlog::warn(concat("the defaults do not fit the memory at hand, so this runs with ", sacrifice));
  }
  const bool wants_snapshots = settings.memory.snapshots_per_sequence != 0;
  if (wants_snapshots && plan.snapshots.num_items == 0 && (model.description.delta_net || plan.slots.holds_rings)) {
    spdlog::warn(concat("there is no room for snapshots of ",
                        plan.slots.holds_rings ? "the attention windows" : "recurrent state",
                        ", so prompts are not reused"));
  }
  if (info.context_tokens > info.trained_context_tokens) {
    spdlog::info(concat("-c lets one sequence run past the ", info.trained_context_tokens,
                        " tokens that the model was trained on"));
  }
  if (const auto& head = model.description.rank_head; info.is_encoder && head && head->dense.num_values == 0) {
    spdlog::warn(
        "the file lacks the pooler that BERT's classifiers read, so scores may differ from the original's; "
        "serve the safetensors folder instead");
  }
  if (info.max_sequences < settings.max_sequences) {
    spdlog::warn(concat("-np is lowered to ", info.max_sequences, ", because each sequence needs ",
                        kernels::kPageTokens, " tokens of -c and one row of -b and -ub"));
  }
  const int num_expert_layers = info.num_cpu_expert_layers;
  spdlog::info(concat("loaded ", info.architecture, " ", info.file_type, " on ", info.device, " in ",
                      static_cast<int>(seconds * 1000), " ms: ", info.num_gpu_layers, " of ", info.num_layers,
                      " layers on the GPU",
                      num_expert_layers > 0 ? concat(" (", num_expert_layers, " with their experts on the CPU)") : "",
                      ", context ", info.context_tokens, " tokens, ", info.max_sequences, " sequences, ",
                      plan.snapshots.num_items, " snapshots, ", plan.limits.max_rows, " rows a step"));
  for (const PoolForecast& pool : forecast_of(model).pools) {
    std::string uses;
    for (const MemoryUse& use : pool.uses) uses += concat(", ", use.purpose, " ", use.num_bytes >> 20U);
    spdlog::info(concat("memory of ", pool.pool.name, " in MiB: up to ", pool.planned_bytes >> 20U, " of a budget of ",
                        pool.pool.budget_bytes >> 20U, uses));
  }
  for (size_t id = 0; id < info.adapters.size(); ++id) {
    spdlog::info(concat("adapter ", id, " is ", info.adapters[id].path.string()));
  }
  if (model.drafter) {
    const DrafterInfo& drafter = model.drafter->info();
    spdlog::info(concat("drafting with ", drafter.name, ", up to ", drafter.max_drafts, " tokens a round, in ",
                        plan.drafts.device_bytes() >> 20U, " MiB of its own"));
  }
}

std::string fallback_cause(const Deployment& deployment) {
  if (deployment.fit.plan.uses_gpu) return {};
  return deployment.machine.gpu ? "not even one layer fits the GPU's budget" : deployment.machine.no_gpu_cause;
}

[[noreturn]] void throw_out_of_memory(const char* cause) {
  throw SettingsError(concat("memory ran out while the model was loading (", cause,
                             "); another process or a ulimit holds what the plan counted on, so free it, or lower "
                             "--memory-limit"));
}

}  // namespace

LoadedSite::LoadedSite(const ModelFile& file, const ModelDescription& model, const kernels::StepLimits& limits,
                       size_t workspace_bytes, const WeightsLayout& layout, kernels::Backend& backend, Ledger& ledger,
                       const WeightsOptions& options)
    : workspace(backend, ledger, Purpose::kWorkspace, workspace_bytes),
      weights(file, model, layout, prepared(backend, limits, workspace), ledger, options) {}

LoadedModel::LoadedModel(const ModelFile& file, const config::EngineSettings& settings, const LoadOptions& options)
    : memory_settings(settings.memory),
      description(describe_model(file, settings.model)),
      tokenizer(file.metadata()),
      info(read_info(file, description, tokenizer)),
      max_queued(settings.max_queued),
      drafter_source(options.find_drafter ? options.find_drafter(settings, file, description) : nullptr),
      deployment(deploy(file, description, drafter_source ? drafter_source->needs() : DraftNeeds{}, settings,
                        options.find_hardware(settings))),
      ledger(deployment.has_unified_pool() ? std::optional(deployment.machine.pools.front().name) : std::nullopt),
      staging(ledger, "host", Purpose::kStaging, plan.workspace.staging),
      main(file, description, plan.limits, plan.workspace.device, plan.weights, *backend, ledger,
           weights_options(deployment, options, 0)),
      host(deployment.host ? std::make_unique<LoadedSite>(file, description, plan.limits, plan.host.workspace_bytes,
                                                          plan.host.weights, *deployment.host, ledger,
                                                          weights_options(deployment, options, plan.weights.num_bytes))
                           : nullptr),
      caches(plan.pages, plan.slots, plan.snapshots, deployment.sites(), ledger),
      decoder(description, main.weights, host ? &host->weights : nullptr, caches, plan, deployment.sites(), ledger),
      drafter(drafter_source ? drafter_source->load({*backend, plan, ledger, main.weights, caches, decoder,
                                                     weights_options(deployment, {}, 0).drops_page_cache})
                             : nullptr),
      stepper(
          *backend, [this](const kernels::StepLayout& layout) { return decoder.forward(layout); }, host != nullptr),
      rank_head(description.rank_head ? std::make_unique<RankHead>(file, *description.rank_head, ledger) : nullptr),
      pooler(*backend, decoder.buffers().normed, description.width, info.is_encoder, rank_head.get()) {
  drafter_source.reset();
  const Forecast forecast = forecast_of(*this);
  info.device = device_name(*backend) + (host ? " and " + device_name(*deployment.host) : "");
  info.context_tokens = forecast.context_tokens;
  // An encoder's input is one run, within its table of positions.
  if (info.is_encoder)
    info.context_tokens = std::min({info.context_tokens, info.trained_context_tokens, forecast.step_rows});
  info.max_sequences = forecast.max_sequences;
  info.num_layers = forecast.num_layers;
  info.num_gpu_layers = forecast.num_gpu_layers;
  info.num_cpu_expert_layers = forecast.num_cpu_expert_layers;
  info.adapters = settings.model.adapters;
  info.cpu_fallback_cause = fallback_cause(deployment);
}

std::shared_ptr<LoadedModel> load_model(const config::EngineSettings& settings, const LoadOptions& options) {
  const Clock::time_point start = Clock::now();
  std::shared_ptr<LoadedModel> model;
  try {
    model = naming_model(settings.model_path, [&] {
      return std::make_shared<LoadedModel>(*open_model_file(settings.model_path), settings, options);
    });
    malloc_trim(0);  // the header's strings would otherwise stay resident
    warm_up(model->stepper, model->caches, model->plan.limits);
  } catch (const kernels::OutOfMemory& error) {
    throw_out_of_memory(error.what());
  } catch (const std::bad_alloc&) {
    throw_out_of_memory("the heap could not grow");
  }
  if (const std::string& cause = model->info.cpu_fallback_cause; !cause.empty()) {
    spdlog::warn(concat("running on the CPU, because no GPU is usable: ", cause));
  }
  log_outcome(*model, settings, seconds_between(start, Clock::now()));
  return model;
}

}  // namespace outrider::engine
