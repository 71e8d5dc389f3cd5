#include "engine/machine/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>

#include "engine/machine/system_files.h"

namespace outrider::engine {
namespace {

// Version 1 writes "no limit" as the largest multiple of the page size below 2^63.
constexpr size_t kNoCgroupLimit = size_t{1} << 62U;

struct Membership {
  bool is_version_1 = false;
  std::filesystem::path group;  // from the root of our cgroup namespace
};

struct CgroupMount {
  std::filesystem::path group;  // the one that is mounted; a container's own, where it has no namespace
  std::filesystem::path folder;
};

bool lists_memory(const std::string& names) { return ("," + names + ",").find(",memory,") != std::string::npos; }

// Lines are "4:memory:/path" in version 1 and "0::/path" in version 2. Where there are both, version 1 has the limits.
std::optional<Membership> read_membership(const std::filesystem::path& system_root) {
  std::optional<Membership> membership;
  for (const std::string& line : read_lines(system_root / "proc/self/cgroup")) {
    std::istringstream fields(line);
    std::string id;
    std::string controllers;
    std::string group;
    std::getline(std::getline(std::getline(fields, id, ':'), controllers, ':'), group);
    if (lists_memory(controllers)) return Membership{true, group};
    if (id == "0") membership = {false, group};
  }
  return membership;
}

// mountinfo writes a space or a backslash as a backslash and three octal digits.
std::string unescape_mount_path(std::string text) {
  for (size_t at = text.find('\\'); at != std::string::npos && at + 3 < text.size(); at = text.find('\\', at + 1)) {
    text.replace(at, 4, 1, static_cast<char>(std::strtol(text.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return text;
}

bool is_within(const std::filesystem::path& group, const std::filesystem::path& ancestor) {
  const std::filesystem::path steps = group.lexically_relative(ancestor);
  return !steps.empty() && *steps.begin() != "..";
}

// Lines are "id parent device group folder options... - type source options". Of two that show our group, the later
// may be covering the earlier.
CgroupMount find_cgroup_mount(const std::filesystem::path& system_root, const Membership& membership) {
  CgroupMount mount{"/", membership.is_version_1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup"};
  for (const std::string& line : read_lines(system_root / "proc/self/mountinfo")) {
    std::istringstream words(line);
    std::string skipped;
    std::string group;
    std::string folder;
    std::string type;
    std::string options;
    words >> skipped >> skipped >> skipped >> group >> folder;
    while (skipped != "-" && words >> skipped) continue;
    words >> type >> skipped >> options;
    const bool has_limits = membership.is_version_1 ? type == "cgroup" && lists_memory(options) : type == "cgroup2";
    const CgroupMount listed{unescape_mount_path(group), unescape_mount_path(folder)};
    if (has_limits && is_within(membership.group, listed.group)) mount = listed;
  }
  return mount;
}

std::optional<CgroupLimit> read_version_1_limit(const std::filesystem::path& folder) {
  const SizeTable stat(folder / "memory.stat");
  // The second covers ancestors that a container cannot see.
  const size_t limit_bytes = std::min(read_number(folder / "memory.limit_in_bytes").value_or(SIZE_MAX),
                                      stat.find("hierarchical_memory_limit").value_or(SIZE_MAX));
  if (limit_bytes >= kNoCgroupLimit) return std::nullopt;
  return CgroupLimit{limit_bytes, less_or_zero(read_number(folder / "memory.usage_in_bytes").value_or(0),
                                               stat.sum({"total_active_file", "total_inactive_file"}))};
}

std::optional<CgroupLimit> read_version_2_limit(const std::filesystem::path& folder) {
  const size_t limit_bytes = std::min(read_number(folder / "memory.max").value_or(SIZE_MAX),
                                      read_number(folder / "memory.high").value_or(SIZE_MAX));
  if (limit_bytes >= kNoCgroupLimit) return std::nullopt;
  // Not "file", which includes tmpfs and shared memory: without swap those cannot be dropped.
  const size_t reclaimable =
      SizeTable(folder / "memory.stat").sum({"active_file", "inactive_file", "slab_reclaimable"});
  return CgroupLimit{limit_bytes, less_or_zero(read_number(folder / "memory.current").value_or(0), reclaimable),
                     read_stall_percent(folder / "memory.pressure")};
}

}  // namespace

std::vector<CgroupLimit> read_cgroup_limits(const std::filesystem::path& system_root) {
  const std::optional<Membership> membership = read_membership(system_root);
  if (!membership) return {};
  const CgroupMount mount = find_cgroup_mount(system_root, *membership);
  std::vector<std::filesystem::path> folders{system_root / mount.folder.relative_path()};
  if (is_within(membership->group, mount.group)) {
    for (const std::filesystem::path& name : membership->group.lexically_relative(mount.group)) {
      if (name != ".") folders.push_back(folders.back() / name);
    }
  }
  std::vector<CgroupLimit> limits;
  for (const std::filesystem::path& folder : folders) {
    const auto limit = membership->is_version_1 ? read_version_1_limit(folder) : read_version_2_limit(folder);
    if (limit) limits.push_back(*limit);
  }
  return limits;
}

}  // namespace outrider::engine
