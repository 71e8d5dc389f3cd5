// Where the model comes from: -m or -hf.
#pragma once

#include "config/engine_settings.h"

namespace outrider::cli {

// Fetches the model that -hf names, if any, and sets model_path. Throws if there is not exactly one of -m and -hf.
void resolve_model_path(config::EngineSettings& settings);

}  // namespace outrider::cli
