// The settings of `outrider serve`, from its command line, the environment and --config.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/engine_settings.h"
#include "config/flag_set.h"
#include "config/server_settings.h"

namespace outrider::config {

// For a command that takes all that `serve` takes. It adds its own flags first:
//   FlagSet flags("outrider inspect plan", "Show what serve would allocate.");
//   flags.add_switch("--json", "Print JSON", json);
//   add_serve_flags(flags, engine, server);
//   if (const std::optional<int> status = parse_flags(flags, arguments)) return *status;
void add_serve_flags(FlagSet& flags, EngineSettings& engine, ServerSettings& server);

// Returns the exit status if the program should stop here, as parse_flags does.
[[nodiscard]] std::optional<int> parse_serve_flags(const std::vector<std::string>& arguments, EngineSettings& engine,
                                                   ServerSettings& server);

struct ServeSettings {
  EngineSettings engine;
  ServerSettings server;
};

// These two touch nothing but their arguments, and throw nothing but UsageError.
ServeSettings parse_settings(const Sources& sources);
ServeSettings parse_config_text(std::string_view text);

}  // namespace outrider::config
