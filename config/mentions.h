// Reads which flags a command line, an environment or a file mentions. Each reader throws UsageError.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "config/flag_set.h"

namespace outrider::config {

struct Mention {
  const Flag* flag = nullptr;
  FlagValue value;
};

// Turns the value of a switch into "on" or "off", the other way round for a negation.
[[nodiscard]] Mention make_mention(const FlagSet::Match& match, const FlagValue& value);

[[nodiscard]] bool names_a_setting(std::string_view variable);

[[nodiscard]] std::vector<Mention> read_arguments(const FlagSet& flags, const std::vector<std::string>& arguments);

// Leaves a note for each variable that is empty or unknown.
[[nodiscard]] std::vector<Mention> read_environment(FlagSet& flags,
                                                    const std::map<std::string, std::string>& environment);

// `text` has been through plain_lines. `home` replaces a value's leading "~".
[[nodiscard]] std::vector<Mention> read_config(const FlagSet& flags, std::string_view text,
                                               const std::filesystem::path& file, const std::string& home);

}  // namespace outrider::config
