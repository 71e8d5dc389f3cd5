// Brings one file into the cache.
#pragma once

#include <iosfwd>
#include <string>

#include "server/hub/repo_cache.h"

namespace outrider::hub {

// Makes cache.blob(file) exist, with its size and hash verified. It resumes what an earlier run left, retries while
// there is progress, and waits for another process that is fetching the same blob. `target` is the URL's path.
// Throws HubError or std::filesystem::filesystem_error.
void download_blob(const HubSettings& settings, const std::string& target, const RemoteFile& file,
                   const RepoCache& cache, std::ostream& out);

}  // namespace outrider::hub
