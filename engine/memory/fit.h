// Fills in what the settings leave open, so that every pool stays within its budget.
#pragma once

#include <string>

#include "engine/machine/machine.h"
#include "engine/memory/plan.h"

namespace outrider::engine {

struct Fit {
  Plan plan;              // with a refusal, the smallest that the settings allow
  std::string refusal;    // the shortfall and the nearest settings that would fit; empty if these do
  std::string sacrifice;  // what had to be less than its default, as flags; or empty
};

// What is left to its default gives way in this order: snapshots down to two a sequence, the context down to 4,096
// tokens, the step's rows, the sequences, experts on the GPU, layers on the GPU, and last the context down to 1,024.
// Throws SettingsError for settings that no memory would help.
Fit fit_plan(const Planner& planner, const config::EngineSettings& settings, const Machine& machine);

}  // namespace outrider::engine
