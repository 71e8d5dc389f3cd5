// An open file that a model is read from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "engine/formats/model_file.h"
#include "engine/formats/printable.h"

namespace outrider::engine {

// Where one tensor lies, from the start of a file's data section.
struct Extent {
  std::string tensor_name;
  uint64_t offset = 0;
  uint64_t num_bytes = 0;
};

// Every method throws ModelError, and none names the file.
class InputFile {
 public:
  // Refuses what is empty or no regular file, and what a failed download leaves: a Git LFS pointer or a web page.
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] uint64_t num_bytes() const { return num_bytes_; }
  [[nodiscard]] std::string read(uint64_t offset, size_t num_bytes) const;
  // A mapping of its own, so that the pages leave resident memory with it. It may outlive this object.
  [[nodiscard]] TensorData map(uint64_t offset, size_t num_bytes) const;
  // Checks that every tensor lies within the file and that no two overlap.
  void check_extents(uint64_t data_offset, std::vector<Extent> extents) const;

 private:
  struct Descriptor {
    explicit Descriptor(int opened) : value(opened) {}
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor();
    int value;
  };

  [[nodiscard]] uint64_t measure() const;

  Descriptor descriptor_;
  uint64_t num_bytes_ = 0;
};

// Calls `action`, and puts the name of `member`, one of a model's several files, before any ModelError.
template <typename Action>
auto in_member(const std::filesystem::path& member, const Action& action) {
  try {
    return action();
  } catch (const ModelError& error) {
    throw ModelError(printable(member.filename().string()) + ": " + error.what());
  }
}

// Memory for a tensor that is computed at load time. Unlike the heap's, it always returns to the system when freed.
struct TensorBuffer {
  explicit TensorBuffer(size_t num_bytes);

  std::byte* start = nullptr;
  TensorData data;
};

}  // namespace outrider::engine
