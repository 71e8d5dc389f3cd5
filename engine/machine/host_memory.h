// What the host's memory has left for this process.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace outrider::engine {

// One bound on what may be taken of a pool.
struct Supply {
  std::string name;  // as Pool::limited_by gives it
  size_t total_bytes = 0;
  size_t available_bytes = 0;  // with the page cache that can be dropped, and without swap
};

struct HostMemory {
  std::vector<Supply> supplies;  // the machine's, and then one for each cgroup around us that has a limit
  size_t own_bytes = 0;          // what this process holds that none of them counts as available
  double stall_percent = 0;      // the highest of the machine's and those cgroups'
};

// Throws SettingsError if there is no proc/meminfo.
HostMemory read_host_memory(const std::filesystem::path& system_root);

// `process` is an id, or "self". 0 for one that has ended.
size_t resident_bytes_of(const std::string& process);

}  // namespace outrider::engine
