#include "server/hub/download.h"

#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <iomanip>
#include <memory>
#include <sstream>
#include <thread>

#include "server/hub/http_get.h"
#include "server/hub/progress.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxAttemptsWithoutProgress = 4;

struct FileCloser {
  void operator()(FILE* stream) const { std::fclose(stream); }
};
using File = std::unique_ptr<FILE, FileCloser>;

void check_io(bool succeeded, const fs::path& path) {
  if (succeeded) return;
  const std::error_code cause(errno, std::generic_category());
  throw fs::filesystem_error("input or output failed", path, cause);
}

File open_for_append(const fs::path& path) {
  fs::create_directories(path.parent_path());
  File stream(std::fopen(path.c_str(), "a+be"));
  check_io(stream != nullptr, path);
  return stream;
}

// Closing the file releases the lock. A file system without locks goes without.
File take_lock(const fs::path& path, const RemoteFile& file, std::ostream& out) {
  File lock = open_for_append(path);
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    out << "waiting for another process that is downloading " << file.path << std::endl;
    while (flock(fileno(lock.get()), LOCK_EX) != 0) check_io(errno == EINTR, path);
  }
  return lock;
}

// The bytes received so far, and their running hash.
class PartialFile {
 public:
  PartialFile(const fs::path& path, const RemoteFile& file) : path_(path), file_(file), stream_(open_for_append(path)) {
    start_hash();
    std::string piece(size_t{1} << 20, '\0');
    std::rewind(stream_.get());
    while (const size_t got = std::fread(piece.data(), 1, piece.size(), stream_.get())) count({piece.data(), got});
    check_io(std::ferror(stream_.get()) == 0, path_);
    if (num_bytes_ > file_.num_bytes) clear();
  }

  [[nodiscard]] uint64_t num_bytes() const { return num_bytes_; }

  void clear() {
    check_io(std::fflush(stream_.get()) == 0 && ftruncate(fileno(stream_.get()), 0) == 0, path_);
    start_hash();
  }

  void append(std::string_view piece) {
    if (piece.size() > file_.num_bytes - num_bytes_) {
      clear();
      throw HubError("the hub sent more of " + file_.path + " than the size that it lists");
    }
    check_io(std::fwrite(piece.data(), 1, piece.size(), stream_.get()) == piece.size(), path_);
    count(piece);
  }

  // Ends the hash; only clear() may follow. What was verified is on the disk before it gets its final name.
  [[nodiscard]] bool verify() {
    check_io(std::fflush(stream_.get()) == 0 && fsync(fileno(stream_.get())) == 0, path_);
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned digest_bytes = 0;
    EVP_DigestFinal_ex(hash_.get(), digest.data(), &digest_bytes);
    std::ostringstream hex;
    for (unsigned i = 0; i < digest_bytes; ++i) hex << std::hex << std::setfill('0') << std::setw(2) << +digest.at(i);
    return hex.str() == file_.hash;
  }

 private:
  void start_hash() {
    const bool is_git_object = file_.hash.size() == kSha1Digits;
    if (hash_ == nullptr || EVP_DigestInit_ex(hash_.get(), is_git_object ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
      throw HubError("OpenSSL cannot compute the hash of " + file_.path);
    }
    if (is_git_object) count("blob " + std::to_string(file_.num_bytes) + '\0');
    num_bytes_ = 0;
  }

  void count(std::string_view piece) {
    EVP_DigestUpdate(hash_.get(), piece.data(), piece.size());
    num_bytes_ += piece.size();
  }

  fs::path path_;
  const RemoteFile& file_;
  File stream_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  uint64_t num_bytes_ = 0;
};

void check_room(const fs::path& folder, const RemoteFile& file, uint64_t needed_bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some network file systems report no size at all.
  if (unknown || space.capacity == 0 || space.available >= needed_bytes) return;
  throw HubError(file.path + " needs " + format_bytes(needed_bytes) + ", but " + folder.string() + " has " +
                 format_bytes(space.available) + " free; make room or set HF_HUB_CACHE");
}

void request_rest(const HubSettings& settings, const std::string& target, const RemoteFile& file, PartialFile& partial,
                  std::ostream& out) {
  Progress progress(out, settings.draw_progress_bar, file.path, partial.num_bytes(), file.num_bytes);
  const auto store = [&](uint64_t offset, std::string_view piece) {
    if (offset != partial.num_bytes()) partial.clear();
    partial.append(piece);
    progress.update(partial.num_bytes());
  };
  http_get(settings, {target, settings.download_timeout_s, partial.num_bytes(), store});
  if (partial.num_bytes() < file.num_bytes) throw TransientError("the hub sent only part of " + file.path);
}

void complete(const HubSettings& settings, const std::string& target, const RemoteFile& file, PartialFile& partial,
              std::ostream& out) {
  uint64_t most_bytes = partial.num_bytes();
  for (int num_attempts = 1; partial.num_bytes() < file.num_bytes; ++num_attempts) {
    try {
      request_rest(settings, target, file, partial, out);
    } catch (const TransientError& error) {
      if (partial.num_bytes() > most_bytes) num_attempts = 1;
      most_bytes = std::max(most_bytes, partial.num_bytes());
      if (num_attempts == kMaxAttemptsWithoutProgress) throw;
      out << error.what() << std::endl;
      std::this_thread::sleep_for(std::chrono::milliseconds(settings.retry_delay_ms << (num_attempts - 1)));
    }
  }
}

}  // namespace

void download_blob(const HubSettings& settings, const std::string& target, const RemoteFile& file,
                   const RepoCache& cache, std::ostream& out) {
  const fs::path blob = cache.blob(file);
  const File lock = take_lock(cache.lock(file), file, out);
  if (holds(blob, file)) return;

  const fs::path partial_path = blob.string() + ".incomplete";
  PartialFile partial(partial_path, file);
  check_room(blob.parent_path(), file, file.num_bytes - partial.num_bytes());
  // If the hash is wrong, the fault may lie in what an earlier run left, which earns a second try from the start.
  for (int tries_left = partial.num_bytes() > 0 ? 2 : 1; tries_left > 0; --tries_left) {
    complete(settings, target, file, partial, out);
    if (partial.verify()) return fs::rename(partial_path, blob);
    partial.clear();
  }
  fs::remove(partial_path);
  throw HubError(file.path + " arrived with the wrong hash and was discarded; try again");
}

}  // namespace outrider::hub
