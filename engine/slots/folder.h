// The folder of --slot-save-path. Names come from clients, so none may lead out of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace outrider::engine {

// The fault is the name's or the file's. A disk that fails throws std::system_error instead.
class SlotRefusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Touches no disk. Throws SlotRefusal unless it is the plain name of a file.
void check_slot_filename(std::string_view name);

class OpenFile {
 public:
  explicit OpenFile(int descriptor) : descriptor_(descriptor) {}
  OpenFile(OpenFile&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~OpenFile();

  [[nodiscard]] int descriptor() const { return descriptor_; }  // negative if opening failed
  [[nodiscard]] uint64_t num_bytes() const;
  // False if the file ends first.
  [[nodiscard]] bool read(uint64_t offset, std::span<std::byte> bytes) const;
  void append(std::span<const std::byte> bytes) const;

 private:
  int descriptor_;
};

// Until it is committed it has another name, and it is removed if it never is.
class NewFile {
 public:
  NewFile(const std::filesystem::path& folder, std::string name);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  [[nodiscard]] const OpenFile& file() const { return file_; }
  // Replaces any file of the name in one stroke, which a loss of power cannot leave half done.
  void commit();

 private:
  OpenFile folder_;
  std::string name_;
  std::string partial_name_;
  OpenFile file_;
};

// Refuses links, and all else that is no regular file.
[[nodiscard]] OpenFile open_saved_file(const std::filesystem::path& folder, const std::string& name);

// What servers left when they were killed in the middle of a save. Those that others are writing now stay.
void remove_partial_files(const std::filesystem::path& folder);

}  // namespace outrider::engine
