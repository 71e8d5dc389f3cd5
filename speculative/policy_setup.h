// The step between loading a model and starting its engine.
#pragma once

#include "engine/loaded_model.h"

namespace outrider::speculative {

// Warms up the model's rounds, and makes the policy that the settings ask for. It has none if the model has no drafter.
// Throws SettingsError for settings under which no draft could ever be verified.
engine::Drafting prepare_drafting(engine::LoadedModel& model, const config::DraftSettings& settings);

}  // namespace outrider::speculative
