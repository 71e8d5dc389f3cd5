// One repository's place in the hub cache, laid out as huggingface_hub does it:
//
//   models--owner--name/blobs/<hash>                the content
//   models--owner--name/snapshots/<commit>/<path>   a relative link to the blob
//   models--owner--name/refs/main                   the commit
//   .locks/models--owner--name/<hash>.lock          held by whoever downloads that blob
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "server/hub/listing.h"

namespace outrider::hub {

// Methods throw HubError or std::filesystem::filesystem_error. A cache that is up to date is never written to.
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& cache_folder, const std::string& repo);

  [[nodiscard]] std::filesystem::path blob(const RemoteFile& file) const { return folder_ / "blobs" / file.hash; }
  [[nodiscard]] std::filesystem::path lock(const RemoteFile& file) const { return locks_ / (file.hash + ".lock"); }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  // The main branch's first, then the others from the newest.
  [[nodiscard]] std::vector<std::filesystem::path> snapshots() const;

  void link(const std::string& commit, const RemoteFile& file) const;
  void set_main(const std::string& commit) const;

 private:
  [[nodiscard]] std::string main_commit() const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

// The relative paths of the files below `snapshot`, without links whose blob is gone.
std::vector<std::string> list_snapshot(const std::filesystem::path& snapshot);

// Whether `path` leads to a file of the listed size.
bool holds(const std::filesystem::path& path, const RemoteFile& file);

}  // namespace outrider::hub
