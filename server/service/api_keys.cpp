#include "server/service/api_keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <system_error>

namespace outrider::server {
namespace {

constexpr size_t kMaxKeyFileBytes = size_t{1} << 20U;

std::string_view without_margins(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

std::string_view without_scheme(const std::string& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return authorization;
  return without_margins(std::string_view(authorization).substr(kScheme.size()));
}

std::vector<std::string> read_key_file(const std::filesystem::path& path) {
  try {
    std::ifstream file(path, std::ios::binary);
    std::string text(kMaxKeyFileBytes + 1, '\0');
    if (!file || file.read(text.data(), std::ssize(text)).bad()) {
      throw std::runtime_error(std::generic_category().message(errno));
    }
    if (!file.eof()) throw std::runtime_error("it is larger than 1 MiB");
    return parse_key_file(std::string_view(text).substr(0, file.gcount()));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot use the key file " + path.string() + ": " + error.what());
  }
}

}  // namespace

std::vector<std::string> parse_key_file(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::vector<std::string> keys;
  while (!text.empty()) {
    if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string_view line = without_margins(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (std::ranges::any_of(line, [](unsigned char byte) { return byte < ' ' && byte != '\t'; })) {
      throw std::runtime_error("it holds control characters; save it as UTF-8, with one key a line");
    }
    if (!line.empty() && !line.starts_with('#')) keys.emplace_back(line);
  }
  if (keys.empty()) throw std::runtime_error("it holds no key; write one key a line");
  return keys;
}

ApiKeys::ApiKeys(const config::ServerSettings& settings)
    : flag_keys_(settings.api_keys), files_(settings.api_key_files) {
  if (const char* folder = std::getenv("CREDENTIALS_DIRECTORY"); folder != nullptr && *folder != '\0') {
    // Both spellings, since a slip of one letter would leave the API open.
    for (const char* name : {"api-keys", "api-key"}) {
      const auto path = std::filesystem::path(folder) / name;
      if (std::filesystem::exists(path)) files_.push_back(path);
    }
  }
  reload();
}

ApiKeys::Digest ApiKeys::digest_of(std::string_view text) {
  Digest digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) == nullptr) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256, so keys cannot be checked");
  }
  return digest;
}

void ApiKeys::reload() {
  std::vector<Digest> digests;
  for (const std::string& key : flag_keys_) {
    if (key.empty()) throw std::runtime_error("--api-key has an empty key, which any client would match");
    digests.push_back(digest_of(key));
  }
  for (const auto& path : files_) {
    for (const std::string& key : read_key_file(path)) digests.push_back(digest_of(key));
  }
  const std::lock_guard lock(mutex_);
  digests_ = std::move(digests);
}

size_t ApiKeys::size() const {
  const std::lock_guard lock(mutex_);
  return digests_.size();
}

bool ApiKeys::admit(const http::Request& request) const {
  if (size() == 0) return true;
  const std::array<Digest, 2> offers = {digest_of(without_scheme(request.authorization)), digest_of(request.x_api_key)};
  const std::lock_guard lock(mutex_);
  bool is_found = false;
  for (const Digest& wanted : digests_) {
    for (const Digest& offer : offers) is_found |= CRYPTO_memcmp(offer.data(), wanted.data(), wanted.size()) == 0;
  }
  return is_found;
}

}  // namespace outrider::server
