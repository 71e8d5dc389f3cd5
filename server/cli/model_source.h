// Where the model comes from: -m or -hf.
#pragma once

#include "config/engine_settings.h"

namespace outrider::cli {

// Throws if there is not exactly one of -m and -hf.
void check_model_source(const config::EngineSettings& settings);
// Checks as above, then fetches the model that -hf names, if any, and sets model_path.
void resolve_model_path(config::EngineSettings& settings);

}  // namespace outrider::cli
