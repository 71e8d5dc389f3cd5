// One request from its bytes, by Beast's parser.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "server/http/handler.h"
#include "server/http/limits.h"
#include "server/http/wire.h"

namespace outrider::server::http {

class BadRequest : public std::runtime_error {
 public:
  BadRequest(int http_status, const std::string& message) : std::runtime_error(message), status(http_status) {}

  int status;
};

class RequestParser {
 public:
  // Fills `request` as its parts come. The id is left as the client sent it.
  RequestParser(const Limits& limits, Request& request);
  RequestParser(const RequestParser&) = delete;
  RequestParser& operator=(const RequestParser&) = delete;
  ~RequestParser();

  // Returns how many bytes it has used; the others must be offered again, once there are more. It pauses at the end of
  // the header, and stops at the end of the request. Throws BadRequest.
  [[nodiscard]] size_t put(std::string_view bytes);

  [[nodiscard]] bool has_header() const;
  [[nodiscard]] bool is_done() const;
  [[nodiscard]] bool expects_continue() const;
  [[nodiscard]] Framing framing() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace outrider::server::http
