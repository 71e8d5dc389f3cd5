// The command line, spelled as llama-server spells it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/engine_settings.h"

namespace CLI {
class App;
}

namespace outrider::config {

inline constexpr int kUsageError = 2;  // the exit status for a bad command line

// -m -hf -ngl -c -np -t -b -ub -fa, their long forms, and drafting's flags. `settings` must outlive the parse.
void add_engine_flags(CLI::App& app, EngineSettings& settings);

// Parses the arguments that follow a subcommand's name. Returns the exit status if the program should stop here, having
// printed the help or the error. A flag declared as "--ngl" is typed, and shown, as "-ngl" (see kSingleDashFlags).
[[nodiscard]] std::optional<int> parse_flags(CLI::App& app, const std::vector<std::string>& arguments);

}  // namespace outrider::config
