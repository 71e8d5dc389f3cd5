#include "server/http/listener.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <stdexcept>
#include <system_error>

namespace outrider::server::http {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
// A client whose host has vanished sends no FIN. Probes find that out while its request waits in the queue.
constexpr int kSecondsBeforeProbes = 60;
constexpr int kSecondsBetweenProbes = 10;

[[noreturn]] void throw_last_error() { throw std::runtime_error(std::generic_category().message(errno)); }

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

Descriptor listen_at(const sockaddr* address, socklen_t num_bytes) {
  Descriptor socket(::socket(address->sa_family, SOCK_STREAM | kSocketFlags, 0));
  if (!socket) throw_last_error();
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address->sa_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);  // "::" means every address
  if (bind(socket.get(), address, num_bytes) != 0 || listen(socket.get(), SOMAXCONN) != 0) throw_last_error();
  return socket;
}

Descriptor listen_on_tcp(std::string host, int port) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error = getaddrinfo(host.empty() ? nullptr : host.c_str(), std::to_string(port).c_str(), &hints, &first);
  if (error != 0) throw std::runtime_error(gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  // Clients given "localhost" try IPv4 in the end, but not all of them try IPv6.
  const addrinfo* chosen = first;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = first;
  return listen_at(chosen->ai_addr, chosen->ai_addrlen);
}

// A server that was killed leaves its socket's file behind. Any other file, and a live socket, is not ours to remove.
bool is_stale_socket(const sockaddr_un& address) {
  struct stat status {};
  if (lstat(address.sun_path, &status) != 0 || !S_ISSOCK(status.st_mode)) return false;
  const Descriptor probe(socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0));
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         errno == ECONNREFUSED;
}

Descriptor listen_on_file(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    throw std::runtime_error("the path is longer than " + std::to_string(sizeof address.sun_path - 1) + " bytes");
  }
  path.copy(address.sun_path, path.size());
  if (is_stale_socket(address)) unlink(path.c_str());
  return listen_at(reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

std::string address_text(int family, const void* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(family, address, text.data(), text.size());
  return text.data();
}

}  // namespace

Listener::Listener(const std::string& host, int port) {
  const bool is_file = host.ends_with(".sock");
  try {
    socket_ = is_file ? listen_on_file(host) : listen_on_tcp(host, port);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot listen on " + host + (is_file ? "" : " port " + std::to_string(port)) + ": " +
                             error.what() + "; choose another --host" + (is_file ? "" : " or --port"));
  }
  if (is_file) socket_file_.reset(new std::string(host));
  read_address();
}

Listener::Listener(Descriptor inherited) : socket_(std::move(inherited)), is_inherited_(true) {
  fcntl(socket_.get(), F_SETFL, fcntl(socket_.get(), F_GETFL) | O_NONBLOCK);
  read_address();
}

void Listener::RemoveFile::operator()(const std::string* path) const {
  unlink(path->c_str());
  delete path;
}

void Listener::read_address() {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
    sockaddr_un file;
    sockaddr_storage zeroed;  // longer than any path, so that one always ends
  } address{.zeroed = {}};
  socklen_t num_bytes = sizeof address;
  if (getsockname(socket_.get(), &address.any, &num_bytes) != 0) throw_last_error();
  if (address.any.sa_family == AF_INET) {
    address_ = address_text(AF_INET, &address.v4.sin_addr);
    port_ = ntohs(address.v4.sin_port);
    is_local_ = address_.starts_with("127.");
  } else if (address.any.sa_family == AF_INET6) {
    address_ = "[" + address_text(AF_INET6, &address.v6.sin6_addr) + "]";
    port_ = ntohs(address.v6.sin6_port);
    is_local_ = address_ == "[::1]" || address_.starts_with("[::ffff:127.");
  } else if (address.any.sa_family == AF_UNIX) {
    const char* path = address.file.sun_path;
    address_ = path[0] != '\0' ? path : "@" + std::string(path + 1);
  } else {
    throw std::runtime_error("the socket that systemd passed is neither a TCP nor a Unix socket");
  }
}

std::string Listener::url(bool is_tls) const {
  if (port_ == 0) return "unix://" + address_;
  return (is_tls ? "https://" : "http://") + address_ + ":" + std::to_string(port_);
}

Descriptor Listener::accept() const {
  Descriptor client(accept4(socket_.get(), nullptr, nullptr, kSocketFlags));
  if (client && port_ != 0) {
    set_option(client, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(client, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(client, IPPROTO_TCP, TCP_KEEPIDLE, kSecondsBeforeProbes);
    set_option(client, IPPROTO_TCP, TCP_KEEPINTVL, kSecondsBetweenProbes);
  }
  return client;
}

}  // namespace outrider::server::http
