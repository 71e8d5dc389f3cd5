#include "speculative/policy_setup.h"

#include <spdlog/spdlog.h>

#include "engine/concat.h"
#include "engine/scheduler/job.h"
#include "engine/scheduler/rehearsal.h"
#include "speculative/policy.h"

namespace outrider::speculative {
namespace {

using engine::concat;

int microseconds(double seconds) { return static_cast<int>(seconds * 1e6); }

std::string describe(const engine::MeasuredCosts& costs) {
  std::string text = "a step's rows:us are";
  for (const auto& step : costs.steps) text += concat(" ", step.count, ":", microseconds(step.seconds));
  if (costs.drafts.empty()) return text;
  text += ", and a draft's tokens:us";
  for (const auto& draft : costs.drafts.front()) text += concat(" ", draft.count, ":", microseconds(draft.seconds));
  return text;
}

}  // namespace

engine::Drafting prepare_drafting(engine::LoadedModel& model, const config::DraftSettings& settings) {
  if (!model.drafter) return {};
  const int max_drafts = model.drafter->info().max_drafts;
  if (settings.n_min > max_drafts) {
    throw engine::SettingsError(
        concat("--spec-draft-n-min is ", settings.n_min, ", but no draft is longer than ", max_drafts, " tokens"));
  }
  if (settings.num_gpu_layers && (*settings.num_gpu_layers == 0) != (model.backend->info().pool == "host")) {
    spdlog::info(concat("-ngld has no effect: the drafter runs with the model, on ", model.info.device));
  }
  const bool is_fixed = settings.policy == config::DraftPolicy::kFixed;
  // A synchronous backend records nothing, so only the adaptive policy has a use for its times.
  if (is_fixed && !model.backend->is_asynchronous()) return {settings, make_fixed_policy(settings.n_min)};

  const engine::Clock::time_point start = engine::Clock::now();
  const kernels::StepLimits& limits = model.plan.limits;
  const engine::MeasuredCosts costs = engine::warm_up_rounds(model.stepper, model.caches, limits, *model.drafter);
  spdlog::info(concat("draft lengths are ", is_fixed ? "fixed" : "adaptive", "; timed in ",
                      microseconds(engine::seconds_between(start, engine::Clock::now())) / 1000, " ms, ",
                      describe(costs)));
  if (is_fixed) return {settings, make_fixed_policy(settings.n_min)};
  return {settings, make_adaptive_policy(costs, {limits.max_runs, limits.max_outputs, settings.n_min})};
}

}  // namespace outrider::speculative
