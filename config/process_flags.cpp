// Connects a FlagSet to this process: its environment, its files and its output.
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <sstream>
#include <system_error>

#include "config/flag_set.h"
#include "config/mentions.h"

namespace outrider::config {
namespace {

std::map<std::string, std::string> process_environment() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals != std::string_view::npos) variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

// The size is not asked for, since the file may be a pipe.
std::string read_small_file(const std::filesystem::path& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  if (!file) throw std::system_error(errno, std::generic_category());
  std::string bytes(kMebibyte + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (std::ferror(file.get()) != 0) throw std::system_error(errno, std::generic_category());
  if (bytes.size() > kMebibyte) throw std::runtime_error("it is larger than 1 MiB");
  return bytes;
}

}  // namespace

std::optional<int> parse_flags(FlagSet& flags, const std::vector<std::string>& arguments) {
  try {
    if (const std::optional<std::string> reply = flags.parse({arguments, process_environment(), read_small_file})) {
      std::cout << *reply;
      return EXIT_SUCCESS;
    }
  } catch (const UsageError& error) {
    std::istringstream lines(error.what());
    for (std::string line; std::getline(lines, line);) std::cerr << "error: " << line << '\n';
    return kUsageError;
  }
  for (const auto& [name, value] : flags.exported_variables()) setenv(name.c_str(), value.c_str(), /*replace=*/1);
  return std::nullopt;
}

bool environment_has_settings() {
  return std::ranges::any_of(process_environment(), [](const auto& entry) { return names_a_setting(entry.first); });
}

}  // namespace outrider::config
