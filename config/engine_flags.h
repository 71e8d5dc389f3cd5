// The flags of the model, its placement, memory and drafting.
#pragma once

#include "config/engine_settings.h"
#include "config/flag_set.h"

namespace outrider::config {

// For a command that loads a model and serves nothing. `settings` must outlive the parse.
void add_engine_flags(FlagSet& flags, EngineSettings& settings);

}  // namespace outrider::config
