#include "engine/formats/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace outrider::engine {

OutputFile::TemporaryName::~TemporaryName() {
  if (!path.empty()) unlink(path.c_str());
}

OutputFile::OutputFile(std::filesystem::path path, std::string_view magic, uint64_t num_bytes)
    : path_(std::move(path)) {
  check_replaceable(magic);
  const std::filesystem::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  // A nameless file can only be given a name through /proc.
  const bool can_name = access("/proc/self/fd", X_OK) == 0;
  const int nameless = can_name ? open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666) : -1;
  const std::string name = nameless < 0 ? unused_name() : "";
  file_.reset(nameless < 0 ? std::fopen(name.c_str(), "wbxe") : fdopen(nameless, "wb"));
  check(file_ != nullptr);
  temporary_.path = name;
  const bool has_room = fallocate(fileno(file_.get()), FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(num_bytes)) == 0;
  if (!has_room && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    fail("there is no room for its " + std::to_string((num_bytes >> 20U) + 1) + " MiB");
  }
}

void OutputFile::write(std::span<const std::byte> bytes) {
  check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

void OutputFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  if (temporary_.path.empty()) {
    const std::string nameless = "/proc/self/fd/" + std::to_string(fileno(file_.get()));
    const std::string name = unused_name();
    check(linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0);
    temporary_.path = name;
  }
  check(std::rename(temporary_.path.c_str(), path_.c_str()) == 0);
  temporary_.path.clear();
}

void OutputFile::check_replaceable(std::string_view magic) const {
  std::error_code error;
  const std::filesystem::file_type type = std::filesystem::status(path_, error).type();
  if (type == std::filesystem::file_type::not_found && path_.has_filename()) return;
  if (error) fail(error.message());
  if (type != std::filesystem::file_type::regular) fail("it is not a regular file");
  const std::unique_ptr<std::FILE, Closer> old(std::fopen(path_.c_str(), "rbe"));
  check(old != nullptr);
  std::string start(magic.size(), '\0');
  start.resize(std::fread(start.data(), 1, start.size(), old.get()));
  if (!start.empty() && start != magic) fail("a file of another kind has that name; remove it, or choose another");
}

std::string OutputFile::unused_name() const {
  return path_.parent_path() / ("outrider-" + std::to_string(std::random_device()()) + ".partial");
}

void OutputFile::fail(const std::string& cause) const {
  throw std::runtime_error("cannot write " + path_.string() + ": " + cause);
}

void OutputFile::check(bool has_succeeded) const {
  if (!has_succeeded) fail(std::generic_category().message(errno));
}

}  // namespace outrider::engine
