// Where the model comes from: -m or -hf.
#pragma once

#include "config/engine_settings.h"

namespace outrider::cli {

// Throws if there is not exactly one of -m and -hf, or there are both -md and -hfd.
void check_model_source(const config::EngineSettings& settings);
// Checks as above, then fetches what -hf and -hfd name, if anything, and sets each model_path.
void resolve_model_path(config::EngineSettings& settings);

}  // namespace outrider::cli
