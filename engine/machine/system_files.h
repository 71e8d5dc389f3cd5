// Reads the small files of /proc and /sys. One that is absent, or holds no number, gives nothing.
#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace outrider::engine {

constexpr size_t less_or_zero(size_t value, size_t taken) { return value > taken ? value - taken : 0; }

std::vector<std::string> read_lines(const std::filesystem::path& path);
std::optional<size_t> read_number(const std::filesystem::path& path);

// A file of lines such as "MemFree: 12 kB", "Node 1 MemFree: 12 kB" or "active_file 12288". Values are in bytes.
class SizeTable {
 public:
  explicit SizeTable(const std::filesystem::path& path);

  [[nodiscard]] std::optional<size_t> find(const std::string& name) const;
  // Those that are absent count as 0.
  [[nodiscard]] size_t sum(std::initializer_list<const char*> names) const;

 private:
  std::map<std::string, size_t> sizes_;
};

// From a PSI file: for what percentage of the last 10 seconds some task waited for memory. 0 without the file.
double read_stall_percent(const std::filesystem::path& path);

}  // namespace outrider::engine
