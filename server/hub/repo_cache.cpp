#include "server/hub/repo_cache.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <utility>

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

// Entries are made under this name and then renamed, so that other processes never see half of one.
fs::path staging_path(const fs::path& path) {
  fs::create_directories(path.parent_path());
  fs::path staged = path.string() + "." + std::to_string(gettid()) + ".tmp";
  fs::remove(staged);
  return staged;
}

}  // namespace

RepoCache::RepoCache(const fs::path& cache_folder, const std::string& repo) {
  const std::string name = "models--" + std::string(repo).replace(repo.find('/'), 1, "--");
  folder_ = cache_folder / name;
  locks_ = cache_folder / ".locks" / name;
}

std::string RepoCache::main_commit() const {
  std::string commit;
  std::ifstream(folder_ / "refs" / "main") >> commit;
  return commit;
}

std::vector<fs::path> RepoCache::snapshots() const {
  std::vector<fs::path> folders;
  std::error_code none_yet;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "snapshots", none_yet)) {
    if (entry.is_directory()) folders.push_back(entry.path());
  }
  std::ranges::sort(folders, std::greater<>(), [commit = main_commit()](const fs::path& folder) {
    return std::pair(folder.filename() == commit, fs::last_write_time(folder));
  });
  return folders;
}

void RepoCache::link(const std::string& commit, const RemoteFile& file) const {
  const fs::path path = snapshot(commit) / file.path;
  const fs::path staged = staging_path(path);
  std::error_code no_links;
  fs::create_symlink(blob(file).lexically_relative(path.parent_path()), staged, no_links);
  // On a file system without links, the snapshot holds the content itself.
  fs::rename(no_links ? blob(file) : staged, path);
}

void RepoCache::set_main(const std::string& commit) const {
  if (main_commit() == commit) return;
  const fs::path path = folder_ / "refs" / "main";
  const fs::path staged = staging_path(path);
  if (!(std::ofstream(staged) << commit << std::flush)) throw HubError("cannot write " + staged.string());
  fs::rename(staged, path);
}

std::vector<std::string> list_snapshot(const fs::path& snapshot) {
  std::vector<std::string> paths;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
    if (entry.is_regular_file()) paths.push_back(entry.path().lexically_relative(snapshot).string());
  }
  return paths;
}

bool holds(const fs::path& path, const RemoteFile& file) {
  std::error_code absent;
  return fs::file_size(path, absent) == file.num_bytes && !absent;
}

}  // namespace outrider::hub
