#include "engine/machine/system_files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace outrider::engine {

std::vector<std::string> read_lines(const std::filesystem::path& path) {
  std::vector<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

std::optional<size_t> read_number(const std::filesystem::path& path) {
  size_t number = 0;
  if (std::ifstream(path) >> number) return number;
  return std::nullopt;
}

SizeTable::SizeTable(const std::filesystem::path& path) {
  for (const std::string& line : read_lines(path)) {
    std::istringstream words(line);
    std::string name;
    std::string unit;
    size_t value = 0;
    words >> name;
    if (name == "Node") words >> value >> name;
    if (!(words >> value)) continue;
    words >> unit;
    if (name.ends_with(':')) name.pop_back();
    sizes_[name] = unit == "kB" ? value * 1024 : value;
  }
}

std::optional<size_t> SizeTable::find(const std::string& name) const {
  const auto found = sizes_.find(name);
  if (found == sizes_.end()) return std::nullopt;
  return found->second;
}

size_t SizeTable::sum(std::initializer_list<const char*> names) const {
  size_t num_bytes = 0;
  for (const char* name : names) num_bytes += find(name).value_or(0);
  return num_bytes;
}

double read_stall_percent(const std::filesystem::path& path) {
  constexpr std::string_view kStart = "some avg10=";
  for (const std::string& line : read_lines(path)) {
    if (line.starts_with(kStart)) return std::strtod(line.c_str() + kStart.size(), nullptr);
  }
  return 0;
}

}  // namespace outrider::engine
