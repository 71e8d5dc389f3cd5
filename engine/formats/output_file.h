// A large file that a command makes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace outrider::engine {

// The file gets its name only when it is whole. Until then an older one of that name stays, and where the file system
// has nameless files, not even a killed process leaves anything behind. Errors are std::runtime_error, naming the path.
class OutputFile {
 public:
  // Takes room for `num_bytes` at once. It refuses to replace a file that does not start with `magic`, since that is a
  // slip among the arguments.
  OutputFile(std::filesystem::path path, std::string_view magic, uint64_t num_bytes);

  void write(std::span<const std::byte> bytes);
  void write(std::string_view bytes) { write(std::as_bytes(std::span(bytes))); }
  void commit();

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  struct TemporaryName {
    TemporaryName() = default;
    TemporaryName(const TemporaryName&) = delete;
    TemporaryName& operator=(const TemporaryName&) = delete;
    ~TemporaryName();
    std::string path;  // removed at the end, unless it is empty
  };

  void check_replaceable(std::string_view magic) const;
  [[nodiscard]] std::string unused_name() const;
  [[noreturn]] void fail(const std::string& cause) const;
  void check(bool has_succeeded) const;  // fails with errno's text

  std::filesystem::path path_;
  TemporaryName temporary_;
  std::unique_ptr<std::FILE, Closer> file_;
};

}  // namespace outrider::engine
