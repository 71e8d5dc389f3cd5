#include "server/http/api_keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <array>
#include <stdexcept>

namespace outrider::server::http {
namespace {

using Digest = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

Digest digest_of(std::string_view text) {
  Digest digest{};
  if (SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) == nullptr) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256, so keys cannot be checked");
  }
  return digest;
}

std::string_view without_scheme(const std::string& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return authorization;
  return std::string_view(authorization).substr(kScheme.size());
}

}  // namespace

bool has_api_key(const Request& request, const std::vector<std::string>& keys) {
  const std::array<Digest, 2> offers = {digest_of(without_scheme(request.authorization)), digest_of(request.x_api_key)};
  bool is_found = false;
  for (const std::string& key : keys) {
    const Digest wanted = digest_of(key);
    for (const Digest& offer : offers) is_found |= CRYPTO_memcmp(offer.data(), wanted.data(), wanted.size()) == 0;
  }
  return is_found;
}

}  // namespace outrider::server::http
