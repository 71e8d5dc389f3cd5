#include "server/http/transport.h"

#include <sys/socket.h>

#include <cerrno>

namespace outrider::server::http {
namespace {

Transfer outcome_of_call(ssize_t result, Readiness needed) {
  if (result >= 0) return {.num_bytes = static_cast<size_t>(result)};
  if (errno == EAGAIN || errno == EINTR) return {.awaited = needed};
  return {};
}

}  // namespace

Transfer Transport::read(std::span<char> buffer) {
  return outcome_of_call(recv(descriptor(), buffer.data(), buffer.size(), 0), Readiness::kReadable);
}

Transfer Transport::write(std::string_view bytes) {
  return outcome_of_call(send(descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL), Readiness::kWritable);
}

void Transport::end_output() { shutdown(descriptor(), SHUT_WR); }

}  // namespace outrider::server::http
