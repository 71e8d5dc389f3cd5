// An HTTP/1.1 server on its own threads.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "server/http/handler.h"

namespace outrider::server::http {

struct Limits {
  size_t header_bytes = size_t{64} << 10U;
  size_t body_bytes = size_t{32} << 20U;
  std::chrono::milliseconds idle_time = std::chrono::seconds(120);      // until a request's header is complete
  std::chrono::milliseconds transfer_time = std::chrono::seconds(600);  // to read a body, or for a write to be taken
  std::chrono::milliseconds heartbeat_time =
      std::chrono::seconds(30);  // of silence, after which a stream gets a comment
};

class Server {
 public:
  // Listens and serves from here on. Throws std::runtime_error, fit to show, if it cannot.
  Server(const std::string& host, int port, const Handler& handler, const Limits& limits = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Closes every connection. Once it returns, no reply is left and the handler is not called again.
  ~Server();

  [[nodiscard]] int port() const;
  [[nodiscard]] std::string url() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::server::http
