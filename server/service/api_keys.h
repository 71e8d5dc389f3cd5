// Who may use the API.
#pragma once

#include <array>
#include <filesystem>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "config/server_settings.h"
#include "server/http/handler.h"

namespace outrider::server {

// One key a line. Blank lines, those that start with '#', and the space around a key do not count. Throws
// std::runtime_error, which never quotes a key, for what is not such a file or has no key.
[[nodiscard]] std::vector<std::string> parse_key_file(std::string_view text);

// Safe to use from many threads.
class ApiKeys {
 public:
  // Takes those of the flag, of the files, and of the systemd credential "api-keys". Throws as reload() does.
  explicit ApiKeys(const config::ServerSettings& settings);

  // Reads the files again. If it throws std::runtime_error, fit to show, the old keys stay in use.
  void reload();

  [[nodiscard]] size_t size() const;
  // Whether there are no keys, or the request bears one, as `Authorization: Bearer K` or `X-Api-Key: K`. The time that
  // this takes says nothing of a key's bytes or length.
  [[nodiscard]] bool admit(const http::Request& request) const;

 private:
  using Digest = std::array<unsigned char, 32>;
  static Digest digest_of(std::string_view text);

  std::vector<std::string> flag_keys_;
  std::vector<std::filesystem::path> files_;
  mutable std::mutex mutex_;
  std::vector<Digest> digests_;
};

}  // namespace outrider::server
