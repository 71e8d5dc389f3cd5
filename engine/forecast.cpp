#include "engine/forecast.h"

#include <algorithm>

#include "engine/loaded_model.h"
#include "engine/memory/footprint.h"
#include "engine/scheduler/rehearsal.h"

namespace outrider::engine {
namespace {

Forecast summarise(const Fit& fit, const ModelDescription& model, const Machine& machine) {
  const Plan& plan = fit.plan;
  const Placement& placement = plan.placement;
  const int num_layers = static_cast<int>(model.layers.size());
  return {.num_layers = num_layers,
          .num_gpu_layers = plan.uses_gpu ? num_layers - placement.num_host_layers : 0,
          .num_cpu_expert_layers = std::max(placement.num_host_expert_layers - placement.num_host_layers, 0),
          .context_tokens = plan.limits.max_context_tokens,
          .max_sequences = plan.limits.max_runs,
          .step_rows = plan.limits.max_rows,
          .num_snapshots = plan.snapshots.num_items,
          .pools = footprint_of(plan, machine),
          .refusal = fit.refusal};
}

}  // namespace

Forecast make_forecast(const config::EngineSettings& settings, const Machine& machine,
                       const DrafterFinder& find_drafter) {
  return naming_model(settings.model_path, [&] {
    const std::unique_ptr<ModelFile> file = open_model_file(settings.model_path);
    const ModelDescription model = describe_model(*file, settings.model);
    const std::unique_ptr<DrafterSource> drafter = find_drafter ? find_drafter(settings, *file, model) : nullptr;
    const DraftNeeds needs = drafter ? drafter->needs() : DraftNeeds{};
    return summarise(fit_model(*file, model, needs, settings, hardware_of(settings, machine)), model, machine);
  });
}

Forecast forecast_of(const LoadedModel& model) {
  return summarise(model.deployment.fit, model.description, model.deployment.machine);
}

void fill_and_step(LoadedModel& model) {
  for (ItemPool* pool : {&model.caches.pages, &model.caches.slots, &model.caches.snapshots}) pool->storage().fill();
  model.main.workspace.commit();
  if (model.host) model.host->workspace.commit();
  model.decoder.commit();
  const kernels::StepLimits& limits = model.plan.limits;
  const int num_tokens = std::min(limits.max_rows, limits.max_context_tokens - 1);
  Rehearsal({.rows_per_run = num_tokens}, {}, limits.vocab_size, model.caches).run(model.stepper, 1);
}

}  // namespace outrider::engine
