// The command line of `outrider serve`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/engine_settings.h"
#include "config/server_settings.h"

namespace outrider::config {

// Returns the exit status if the program should stop here, as parse_flags does.
[[nodiscard]] std::optional<int> parse_serve_flags(const std::vector<std::string>& arguments, EngineSettings& engine,
                                                   ServerSettings& server);

}  // namespace outrider::config
