// /proc and /sys as some machine shows them.
#pragma once

#include <string>

#include "config/engine_settings.h"
#include "tests/temp_folder.h"

namespace outrider::test {

inline constexpr size_t kMiB = size_t{1} << 20U;
inline constexpr size_t kGiB = size_t{1} << 30U;

inline std::string kilobytes_line(const std::string& name, size_t num_bytes) {
  return name + ":    " + std::to_string(num_bytes / 1024) + " kB\n";
}

class SystemTree : public TempFolder {
 public:
  // With little that is simply free, and much swap: neither may count.
  void set_memory(size_t total_bytes, size_t available_bytes) const {
    const auto draft =
        write("proc/meminfo.new", kilobytes_line("MemTotal", total_bytes) + kilobytes_line("MemFree", kMiB) +
                                      kilobytes_line("MemAvailable", available_bytes) +
                                      kilobytes_line("SwapTotal", 64 * kGiB) + kilobytes_line("SwapFree", 64 * kGiB) +
                                      "HugePages_Total:       0\n");
    std::filesystem::rename(draft, path() / "proc/meminfo");
  }

  void set_number(const std::string& file, size_t number) const { write(file, std::to_string(number) + "\n"); }

  [[nodiscard]] config::EngineSettings settings() const {
    return {.num_gpu_layers = 0, .memory = {.system_root = path()}};
  }
};

}  // namespace outrider::test
