// The memory limits of the control groups around this process, in version 1 or 2.
#pragma once

#include <cstddef>
#include <filesystem>
#include <vector>

namespace outrider::engine {

struct CgroupLimit {
  size_t limit_bytes = 0;  // the lower of memory.max and memory.high, since past either we would not be serving
  size_t used_bytes = 0;   // by all of its processes, less what the kernel can reclaim
  double stall_percent = 0;
};

// Of our own group and each ancestor that can be seen, if it has a limit.
std::vector<CgroupLimit> read_cgroup_limits(const std::filesystem::path& system_root);

}  // namespace outrider::engine
