// A connection's bytes, with or without TLS. No call blocks.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "server/http/descriptor.h"
#include "server/http/event_loop.h"

namespace outrider::server::http {

// With no bytes and nothing to wait for, the connection has ended.
struct Transfer {
  size_t num_bytes = 0;
  std::optional<Readiness> awaited;  // before the same call is tried again; TLS may have to write in order to read
};

// Plain bytes. TLS overrides all three.
class Transport {
 public:
  explicit Transport(Descriptor socket) : socket_(std::move(socket)) {}
  virtual ~Transport() = default;

  [[nodiscard]] int descriptor() const { return socket_.get(); }

  [[nodiscard]] virtual Transfer read(std::span<char> buffer);
  [[nodiscard]] virtual Transfer write(std::string_view bytes);
  virtual void end_output();

 private:
  Descriptor socket_;
};

}  // namespace outrider::server::http
