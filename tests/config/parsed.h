// The settings that a command line, an environment and some files give, or the error.
#pragma once

#include <iomanip>
#include <map>
#include <sstream>
#include <string>

#include "config/server_flags.h"

namespace outrider::config {

using Texts = std::map<std::string, std::string>;
using Words = std::vector<std::string>;

// 'Single quotes' keep an argument whole.
inline Words split_line(const std::string& line) {
  std::istringstream text(line);
  Words arguments;
  for (std::string argument; text >> std::quoted(argument, '\'', '\0');) arguments.push_back(argument);
  return arguments;
}

struct Parsed : ServeSettings {
  explicit Parsed(const std::string& line, const Texts& environment = {}, const Texts& files = {}) {
    const auto read_file = [&files](const std::filesystem::path& path) {
      if (!files.contains(path)) throw std::runtime_error("no such file");
      return files.at(path);
    };
    try {
      ServeSettings::operator=(parse_settings({split_line(line), environment, read_file}));
    } catch (const UsageError& refusal) {
      error = refusal.what();
    }
  }

  std::string error;
};

}  // namespace outrider::config
