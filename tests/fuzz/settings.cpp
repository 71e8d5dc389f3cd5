// Input: arguments, one a line; variables, one a line; and the text of whatever file they name.
#include <sstream>
#include <tuple>

#include "config/server_flags.h"
#include "server/service/api_keys.h"
#include "server/service/log_line.h"
#include "tests/fuzz/fuzz.h"

namespace outrider::fuzz {
namespace {

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

template <typename Parse>
void try_settings(Parse parse) {
  try {
    parse();
  } catch (const config::UsageError&) {
  }
}

void try_key_file(const std::string& text) {
  try {
    for (const std::string& key : server::parse_key_file(text)) require(!key.empty(), "no key is empty");
  } catch (const std::runtime_error&) {
  }
}

}  // namespace

void try_input(std::string_view input) {
  const auto parts = split<3>(input);
  config::Sources sources{.arguments = lines_of(parts[0]), .read_file = [&](const auto&) { return parts[2]; }};
  for (const std::string& line : lines_of(parts[1])) {
    const size_t equals = line.find('=');
    if (equals != std::string::npos) sources.environment[line.substr(0, equals)] = line.substr(equals + 1);
  }
  try_settings([&] { config::parse_settings(sources); });
  try_settings([&] { config::parse_config_text(parts[2]); });
  try_key_file(parts[2]);
  require(server::as_one_line(input).find_first_of("\r\n") == std::string::npos, "a log line stays one line");
}

}  // namespace outrider::fuzz
