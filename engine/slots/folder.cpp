#include "engine/slots/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

constexpr size_t kMaxFilenameBytes = 255;
constexpr std::string_view kPartialPrefix = ".outrider-partial-";
// Without O_NONBLOCK, opening a pipe would wait for its other end.
constexpr int kReadFlags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

[[noreturn]] void throw_disk_error(const char* what) { throw std::system_error(errno, std::generic_category(), what); }

OpenFile open_slot_folder(const std::filesystem::path& path) {
  OpenFile folder(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECTORY));
  if (folder.descriptor() < 0) throw_disk_error("the folder of --slot-save-path cannot be opened");
  return folder;
}

void check_is_regular(const struct stat& status) {
  if (S_ISLNK(status.st_mode)) throw SlotRefusal("it is a link, and links are not followed");
  if (!S_ISREG(status.st_mode)) throw SlotRefusal("it is not a regular file");
}

// A name that nothing has passes.
void check_entry(const OpenFile& folder, const std::string& name) {
  check_slot_filename(name);
  struct stat status {};
  if (fstatat(folder.descriptor(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) check_is_regular(status);
}

std::string random_partial_name() {
  std::random_device device;
  return concat(kPartialPrefix, std::hex, device(), device());
}

OpenFile create_partial_file(const OpenFile& folder, const std::string& name, const std::string& partial_name) {
  check_entry(folder, name);
  constexpr mode_t kOwnerAndGroup = 0660;  // the file holds a conversation
  OpenFile file(
      openat(folder.descriptor(), partial_name.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, kOwnerAndGroup));
  if (file.descriptor() < 0) throw_disk_error("no file can be made in the folder of --slot-save-path");
  flock(file.descriptor(), LOCK_EX | LOCK_NB);  // only for remove_partial_files, so it may fail
  return file;
}

}  // namespace

void check_slot_filename(std::string_view name) {
  const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == 0x7F; };
  if (name.empty() || name.size() > kMaxFilenameBytes) {
    throw SlotRefusal(concat("a file's name must have 1 to ", kMaxFilenameBytes, " bytes"));
  }
  if (name == "." || name == ".." || name.find_first_of("/\\") != std::string_view::npos) {
    throw SlotRefusal("a file's name must not be a path");
  }
  if (std::ranges::any_of(name, is_control)) throw SlotRefusal("a file's name must not have control characters");
  if (name.starts_with(kPartialPrefix)) throw SlotRefusal(concat("a file's name must not begin with ", kPartialPrefix));
}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

uint64_t OpenFile::num_bytes() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) throw_disk_error("reading failed");
  return status.st_size;
}

bool OpenFile::read(uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count == 0) return false;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_disk_error("reading failed");
    offset += count;
    bytes = bytes.subspan(count);
  }
  return true;
}

void OpenFile::append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw_disk_error("writing failed");
    bytes = bytes.subspan(count);
  }
}

NewFile::NewFile(const std::filesystem::path& folder, std::string name)
    : folder_(open_slot_folder(folder)),
      name_(std::move(name)),
      partial_name_(random_partial_name()),
      file_(create_partial_file(folder_, name_, partial_name_)) {}

NewFile::~NewFile() {
  if (!partial_name_.empty()) unlinkat(folder_.descriptor(), partial_name_.c_str(), 0);
}

void NewFile::commit() {
  if (fsync(file_.descriptor()) != 0) throw_disk_error("writing failed");
  if (renameat(folder_.descriptor(), partial_name_.c_str(), folder_.descriptor(), name_.c_str()) != 0) {
    throw_disk_error("the file cannot be given its name");
  }
  partial_name_.clear();
  fsync(folder_.descriptor());  // some file systems cannot, and either file is whole
}

OpenFile open_saved_file(const std::filesystem::path& folder, const std::string& name) {
  const OpenFile open_folder = open_slot_folder(folder);
  check_entry(open_folder, name);
  OpenFile file(openat(open_folder.descriptor(), name.c_str(), kReadFlags));
  if (file.descriptor() < 0 && errno == ENOENT) throw SlotRefusal("there is no such file");
  struct stat status {};
  if (file.descriptor() < 0 || fstat(file.descriptor(), &status) != 0) throw_disk_error("the file cannot be opened");
  check_is_regular(status);
  return file;
}

void remove_partial_files(const std::filesystem::path& folder) {
  std::error_code ignored;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(folder, ignored)) {
    if (!entry.path().filename().string().starts_with(kPartialPrefix)) continue;
    const OpenFile file(open(entry.path().c_str(), kReadFlags));
    if (file.descriptor() >= 0 && flock(file.descriptor(), LOCK_SH | LOCK_NB) == 0) unlink(entry.path().c_str());
  }
}

}  // namespace outrider::engine
