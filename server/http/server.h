// An HTTP/1.1 server on its own threads.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/http/handler.h"
#include "server/http/limits.h"
#include "server/http/listener.h"

namespace outrider::server::http {

class Tls;

struct ServerOptions {
  Limits limits;
  unsigned num_workers = 0;  // 0 chooses
  const Tls* tls = nullptr;  // must outlive the server
  std::function<void(const std::string&)> on_warning;
};

class Server {
 public:
  // Serves from here on.
  Server(std::vector<Listener> listeners, const Handler& handler, ServerOptions options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  // From now on a connection ends with its response, and the clients of an inherited socket are left in its queue, for
  // the next process. Refusing new requests is up to the handler.
  void start_draining();
  // Those that have been read whole, and not yet answered whole.
  [[nodiscard]] size_t num_open_requests() const;
  // Fails the open requests with a 503, and closes every socket. Once it returns, no reply is left and the handler is
  // not called again. The destructor calls it, if nothing has.
  void stop();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::server::http
