#include "engine/formats/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <system_error>

namespace outrider::engine {
namespace {

constexpr const char* kShrank = "the file shrank while it was being read";

[[noreturn]] void throw_errno(const char* what) {
  const std::string cause = std::generic_category().message(errno);
  throw ModelError(what + (": " + cause));
}

// Mapping all pages in one call costs far less than the faults that threads copying from them would take.
std::shared_ptr<void> map_pages(size_t num_bytes, int protection, int flags, int descriptor, uint64_t offset) {
  void* start = mmap(nullptr, num_bytes, protection, flags | MAP_POPULATE, descriptor, static_cast<off_t>(offset));
  if (start == MAP_FAILED) throw_errno("cannot map a tensor into memory");
  return {start, [num_bytes](void* pages) { munmap(pages, num_bytes); }};
}

void refuse_failed_download(std::string head) {
  std::ranges::transform(head, head.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  head.erase(0, head.find_first_not_of(" \t\r\n\xEF\xBB\xBF"));
  if (head.starts_with("version https://git-lfs")) {
    throw ModelError("the file is a Git LFS pointer, not the data; run `git lfs pull`");
  }
  if (head.starts_with("<!doctype") || head.starts_with("<html")) {
    throw ModelError("the file is an HTML page; download it again from its direct link");
  }
}

}  // namespace

InputFile::Descriptor::~Descriptor() {
  if (value >= 0) close(value);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_.value < 0) throw_errno("cannot open the file");
  num_bytes_ = measure();
  if (num_bytes_ == 0) throw ModelError("the file is empty");
  refuse_failed_download(read(0, std::min<uint64_t>(num_bytes_, 64)));
}

uint64_t InputFile::measure() const {
  struct stat status {};
  if (fstat(descriptor_.value, &status) != 0) throw_errno("cannot read the file");
  if (!S_ISREG(status.st_mode)) throw ModelError("not a regular file");
  return static_cast<uint64_t>(status.st_size);
}

std::string InputFile::read(uint64_t offset, size_t num_bytes) const {
  std::string bytes(num_bytes, '\0');
  for (size_t done = 0; done < num_bytes;) {
    const ssize_t got = pread(descriptor_.value, &bytes[done], num_bytes - done, static_cast<off_t>(offset + done));
    if (got == 0) throw ModelError(kShrank);
    if (got < 0 && errno != EINTR) throw_errno("cannot read the file");
    if (got > 0) done += static_cast<size_t>(got);
  }
  return bytes;
}

TensorData InputFile::map(uint64_t offset, size_t num_bytes) const {
  // Touching a page past the end would kill the process.
  if (measure() < offset + num_bytes) throw ModelError(kShrank);
  const size_t lead_bytes = offset % static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  const auto pages = map_pages(lead_bytes + num_bytes, PROT_READ, MAP_SHARED, descriptor_.value, offset - lead_bytes);
  const auto drop_page_cache = [descriptor = descriptor_.value, offset, num_bytes] {
    posix_fadvise(descriptor, static_cast<off_t>(offset), static_cast<off_t>(num_bytes), POSIX_FADV_DONTNEED);
  };
  return {{static_cast<const std::byte*>(pages.get()) + lead_bytes, num_bytes}, pages, drop_page_cache};
}

void InputFile::check_extents(uint64_t data_offset, std::vector<Extent> extents) const {
  const uint64_t data_bytes = num_bytes_ - std::min(data_offset, num_bytes_);
  std::ranges::sort(extents, {}, &Extent::offset);
  const Extent* previous = nullptr;
  for (const Extent& extent : extents) {
    if (extent.offset > data_bytes || extent.num_bytes > data_bytes - extent.offset) {
      throw ModelError("the file is cut off or corrupt: it ends after " + std::to_string(num_bytes_) +
                       " bytes, before the end of tensor " + printable(extent.tensor_name) + "; download it again");
    }
    if (extent.num_bytes == 0) continue;
    if (previous != nullptr && extent.offset < previous->offset + previous->num_bytes) {
      throw ModelError("tensors " + printable(previous->tensor_name) + " and " + printable(extent.tensor_name) +
                       " overlap");
    }
    previous = &extent;
  }
}

TensorBuffer::TensorBuffer(size_t num_bytes) {
  const auto pages = map_pages(num_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  start = static_cast<std::byte*>(pages.get());
  data = {{start, num_bytes}, pages};
}

}  // namespace outrider::engine
