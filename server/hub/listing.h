// The files that a repository's main branch holds.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "server/hub/hub_settings.h"

namespace outrider::hub {

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

struct RemoteFile {
  std::string path;
  uint64_t num_bytes = 0;
  // The SHA-256 of a large file, or Git's object id for a small one. Empty where the hub hides it, as it does in a
  // gated repository.
  std::string hash;
};

struct Listing {
  std::string commit;
  std::map<std::string, RemoteFile> files;  // by path
};

// The commit, every hash and every path are safe to use in a file name; other files are left out. Throws HubError.
Listing list_repository(const HubSettings& settings, const std::string& repo);

}  // namespace outrider::hub
