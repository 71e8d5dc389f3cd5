#include "engine/machine/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "engine/machine/cgroup.h"
#include "engine/machine/machine.h"
#include "engine/machine/system_files.h"

namespace outrider::engine {
namespace {

size_t free_or_cached_bytes(const SizeTable& meminfo) {
  return meminfo.sum({"MemFree", "Active(file)", "Inactive(file)"});
}

// A GH200's driver lends the GPU's memory to Linux as a NUMA node without processors, and meminfo then counts it.
void leave_out_gpu_nodes(const std::filesystem::path& system_root, Supply& supply) {
  std::error_code ignored;
  if (!std::filesystem::exists(system_root / "proc/driver/nvidia", ignored)) return;
  for (const auto& node : std::filesystem::directory_iterator(system_root / "sys/devices/system/node", ignored)) {
    const std::vector<std::string> processors = read_lines(node.path() / "cpulist");
    if (processors.empty() || !processors.front().empty()) continue;
    const SizeTable meminfo(node.path() / "meminfo");
    supply.total_bytes = less_or_zero(supply.total_bytes, meminfo.sum({"MemTotal"}));
    supply.available_bytes = less_or_zero(supply.available_bytes, free_or_cached_bytes(meminfo));
  }
}

Supply read_machine_supply(const std::filesystem::path& system_root) {
  const std::filesystem::path path = system_root / "proc/meminfo";
  const SizeTable meminfo(path);
  if (!meminfo.find("MemTotal") || !(meminfo.find("MemAvailable") || meminfo.find("MemFree"))) {
    throw SettingsError("cannot read the host's memory from " + path.string() +
                        "; /proc must be mounted, and not hidden by a unit's ProcSubset=pid");
  }
  Supply supply{"MemAvailable", meminfo.sum({"MemTotal"}),
                meminfo.find("MemAvailable").value_or(free_or_cached_bytes(meminfo))};
  leave_out_gpu_nodes(system_root, supply);
  return supply;
}

}  // namespace

HostMemory read_host_memory(const std::filesystem::path& system_root) {
  HostMemory memory{.supplies = {read_machine_supply(system_root)},
                    .own_bytes = SizeTable(system_root / "proc/self/status").sum({"RssAnon", "RssShmem"}),
                    .stall_percent = read_stall_percent(system_root / "proc/pressure/memory")};
  for (const CgroupLimit& cgroup : read_cgroup_limits(system_root)) {
    memory.supplies.push_back(
        {"the cgroup's limit", cgroup.limit_bytes, less_or_zero(cgroup.limit_bytes, cgroup.used_bytes)});
    memory.stall_percent = std::max(memory.stall_percent, cgroup.stall_percent);
  }
  return memory;
}

size_t resident_bytes_of(const std::string& process) {
  size_t num_mapped_pages = 0;
  size_t num_resident_pages = 0;
  std::ifstream("/proc/" + process + "/statm") >> num_mapped_pages >> num_resident_pages;
  return num_resident_pages * sysconf(_SC_PAGESIZE);
}

size_t resident_bytes() { return resident_bytes_of("self"); }

}  // namespace outrider::engine
