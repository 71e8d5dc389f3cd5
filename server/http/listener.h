// A socket that clients connect to.
#pragma once

#include <memory>
#include <string>

#include "server/http/descriptor.h"

namespace outrider::server::http {

// The constructors throw std::runtime_error, fit to show.
class Listener {
 public:
  // `host` is a name, an IPv4 or IPv6 address, or the path of a Unix socket, which ends in ".sock".
  Listener(const std::string& host, int port);
  // Takes a socket that a service manager has opened, and that goes on queueing clients between our processes.
  explicit Listener(Descriptor inherited);

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  [[nodiscard]] bool is_inherited() const { return is_inherited_; }
  [[nodiscard]] bool is_local() const { return is_local_; }  // only this host can reach it
  [[nodiscard]] int port() const { return port_; }           // 0 for a Unix socket
  [[nodiscard]] std::string url(bool is_tls) const;

  // A non-blocking connection; or nothing, with the cause in errno.
  [[nodiscard]] Descriptor accept() const;

 private:
  struct RemoveFile {
    void operator()(const std::string* path) const;
  };

  void read_address();

  Descriptor socket_;
  std::unique_ptr<const std::string, RemoveFile> socket_file_;  // if we made one
  std::string address_;
  int port_ = 0;
  bool is_inherited_ = false;
  bool is_local_ = true;
};

}  // namespace outrider::server::http
