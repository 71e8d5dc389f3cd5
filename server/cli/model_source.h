// Where the model comes from: -m or -hf.
#pragma once

#include "config/engine_settings.h"

namespace outrider::cli {

// Throws if there is not exactly one of -m and -hf, or there are both -md and -hfd.
void check_model_source(const config::EngineSettings& settings);
// Checks as above, then fetches what -hf and -hfd name, if anything, and sets each model_path.
void resolve_model_path(config::EngineSettings& settings);
// Forgets a --pooling that no route would use, so that it neither raises -np nor stops the start. The path is resolved.
void drop_unused_pooling(config::EngineSettings& settings, bool asks_for_embeddings);

}  // namespace outrider::cli
