#include "engine/loaded_model.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "engine/concat.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/rehearsal.h"
#include "kernels/backends.h"

namespace outrider::engine {
namespace {

std::string file_type_name(const ModelFile& file) {
  // The recipes of general.file_type that mix types; any other file goes by the type that holds the most values.
  static const std::map<int64_t, std::string> kRecipes{{14, "Q4_K_S"}, {15, "Q4_K_M"}, {16, "Q5_K_S"}, {17, "Q5_K_M"}};
  const auto recipe = kRecipes.find(file.metadata().integer("general.file_type").value_or(-1));
  if (recipe != kRecipes.end()) return recipe->second;
  std::map<DType, int64_t> num_values;
  for (const TensorInfo& tensor : file.tensors()) num_values[tensor.type] += count_values(tensor);
  const auto commonest = std::ranges::max_element(num_values, {}, [](const auto& entry) { return entry.second; });
  return std::string(dtype_info(commonest->first).name);
}

// All that the header alone can tell.
ModelInfo read_info(const ModelFile& file, const ModelDescription& model) {
  ModelInfo info{.architecture = model.architecture,
                 .name = file.metadata().text("general.name").value_or(file.path().stem().string()),
                 .file_type = file_type_name(file),
                 .chat_template = file.metadata().text("tokenizer.chat_template").value_or(""),
                 .tool_chat_template = file.metadata().text("tokenizer.chat_template.tool_use").value_or(""),
                 .vocab_size = model.vocab_size,
                 .width = model.width,
                 .trained_context_tokens = model.trained_context_tokens};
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

Plan plan_for(const ModelDescription& model, const config::EngineSettings& settings, const kernels::Backend& backend,
              const DraftNeeds& draft) {
  const std::optional<kernels::DeviceMemory> memory = backend.memory();
  try {
    return make_plan(model, settings, backend, memory ? std::optional(memory->free_bytes) : std::nullopt, draft);
  } catch (const kernels::BackendError& error) {
    throw ModelError(concat("it cannot run on ", device_name(backend), ": ", error.what()));
  }
}

kernels::Backend& prepared(kernels::Backend& backend, const Plan& plan, const Buffer& workspace) {
  backend.prepare(plan.limits, workspace.data());
  return backend;
}

void log_outcome(const LoadedModel& model, const config::EngineSettings& settings, double seconds) {
  const ModelInfo& info = model.info;
  const Plan& plan = model.plan;
  if (settings.context_tokens == 0 && info.context_tokens < info.trained_context_tokens) {
    spdlog::warn(concat("the context is ", info.context_tokens, " tokens, because the model's own ",
                        info.trained_context_tokens, " do not fit the GPU's free memory"));
  }
  if (info.context_tokens > info.trained_context_tokens) {
    spdlog::info(concat("-c lets one sequence run past the ", info.trained_context_tokens,
                        " tokens that the model was trained on"));
  }
  if (info.max_sequences < settings.max_sequences) {
    spdlog::warn(concat("-np is lowered to ", info.max_sequences, ", because each sequence needs ",
                        kernels::kPageTokens, " tokens of -c and one row of -b and -ub"));
  }
  const auto mebibytes = [](size_t num_bytes) { return charged_bytes(num_bytes) >> 20U; };
  spdlog::info(concat("loaded ", info.architecture, " ", info.file_type, " on ", info.device, " in ",
                      static_cast<int>(seconds * 1000), " ms: context ", info.context_tokens, " tokens, ",
                      info.max_sequences, " sequences, ", plan.limits.max_rows, " rows a step"));
  spdlog::info(concat("memory in MiB: weights ", mebibytes(plan.weights.num_bytes), ", activations ",
                      mebibytes(plan.activations.num_bytes), ", workspace ", mebibytes(plan.workspace.device),
                      ", KV cache up to ", mebibytes(plan.pages.num_bytes()), ", recurrent state up to ",
                      mebibytes(plan.slots.num_bytes())));
  if (model.drafter) {
    const DrafterInfo& drafter = model.drafter->info();
    spdlog::info(concat("drafting with ", drafter.name, ", up to ", drafter.max_drafts, " tokens a round, in ",
                        plan.drafts.device_bytes() >> 20U, " MiB of its own"));
  }
}

}  // namespace

std::unique_ptr<kernels::Backend> choose_backend(const config::EngineSettings& settings, int num_layers) {
  const std::optional<int> num_gpu_layers = settings.num_gpu_layers;
  if (num_gpu_layers == 0) return kernels::make_cpu_backend(settings.num_threads);
  if (num_gpu_layers && *num_gpu_layers < num_layers) {
    throw SettingsError(concat("-ngl ", *num_gpu_layers, " would split the model's ", num_layers,
                               " layers between GPU and CPU, which is not supported; use -ngl ", num_layers,
                               " for the GPU or -ngl 0 for the CPU"));
  }
  try {
    return kernels::make_cuda_backend(0);
  } catch (const kernels::BackendError& error) {
    if (num_gpu_layers) {
      throw SettingsError(
          concat("-ngl asks for the GPU, but none is usable (", error.what(), "); -ngl 0 uses the CPU"));
    }
    spdlog::warn(concat("running on the CPU, because no GPU is usable: ", error.what()));
    return kernels::make_cpu_backend(settings.num_threads);
  }
}

LoadedModel::LoadedModel(const ModelFile& file, const config::EngineSettings& settings,
                         const BackendFactory& make_backend, const DrafterFinder& find_drafter)
    : description(describe_model(file)),
      tokenizer(file.metadata()),
      info(read_info(file, description)),
      drafter_source(find_drafter ? find_drafter(settings, file, description) : nullptr),
      backend(make_backend(settings, static_cast<int>(description.layers.size()))),
      plan(plan_for(description, settings, *backend, drafter_source ? drafter_source->needs() : DraftNeeds{})),
      staging(ledger, "host", Purpose::kStaging, plan.workspace.staging),
      workspace(*backend, ledger, Purpose::kWorkspace, plan.workspace.device),
      weights(file, description, plan.weights, prepared(*backend, plan, workspace), ledger),
      caches(plan.pages, plan.slots, plan.snapshots, *backend, ledger),
      decoder(description, weights, caches, plan, *backend, ledger),
      drafter(drafter_source ? drafter_source->load({*backend, plan, ledger, weights, caches, decoder}) : nullptr),
      stepper(*backend, [this](const kernels::StepLayout&) { return decoder.forward(); }) {
  drafter_source.reset();
  info.device = device_name(*backend);
  info.context_tokens = plan.limits.max_context_tokens;
  info.max_sequences = plan.limits.max_runs;
}

std::shared_ptr<LoadedModel> load_model(const config::EngineSettings& settings, const LoadOptions& options) {
  return load_model(settings, choose_backend, options.find_drafter);
}

std::shared_ptr<LoadedModel> load_model(const config::EngineSettings& settings, const BackendFactory& make_backend,
                                        const DrafterFinder& find_drafter) {
  const Clock::time_point start = Clock::now();
  std::shared_ptr<LoadedModel> model;
  try {
    model = std::make_shared<LoadedModel>(*open_model_file(settings.model_path), settings, make_backend, find_drafter);
  } catch (const ModelError& error) {
    throw ModelError(settings.model_path.string() + ": " + error.what());
  }
  warm_up(model->stepper, model->caches, model->plan.limits);
  log_outcome(*model, settings, seconds_between(start, Clock::now()));
  return model;
}

}  // namespace outrider::engine
