// TLS 1.2 and 1.3, by OpenSSL. Its writes raise SIGPIPE, which the program must ignore.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "server/http/transport.h"

struct ssl_ctx_st;

namespace outrider::server::http {

// Safe to use from many threads.
class Tls {
 public:
  // Reads two PEM files, which may be the same one. Throws std::runtime_error, fit to show.
  Tls(std::string certificate_file, std::string key_file);

  // Reads them again, for the connections to come. If it throws, the old pair stays in use.
  void reload();
  // The handshake happens within the first reads.
  [[nodiscard]] std::unique_ptr<Transport> wrap(Descriptor socket) const;

 private:
  std::string certificate_file_;
  std::string key_file_;
  mutable std::mutex mutex_;
  std::shared_ptr<ssl_ctx_st> context_;
};

}  // namespace outrider::server::http
