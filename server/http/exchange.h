// A request's dealings with the handler: all the work that may be slow, or may throw.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/http/handler.h"
#include "server/http/limits.h"

namespace outrider::server::http {

// What is to be sent next. It may be nothing yet.
struct Progress {
  std::optional<Response> response;
  bool opens_stream = false;
  std::string events;  // or more of a partial response's body
  bool ends_stream = false;
  bool is_broken = false;  // the stream failed, and could not say so
};

// Used by one thread at a time. Destroying it cancels the reply.
class Exchange {
 public:
  // `body_share` is given back, with the body, as soon as the handler has read it.
  Exchange(const Handler& handler, Request request, Share body_share, Wake wake);

  // Handles the request the first time, and polls its reply from then on.
  [[nodiscard]] Progress advance();
  // Ends the reply with an error, in the form that its state allows.
  [[nodiscard]] Progress fail(int status, const std::string& message);

 private:
  Progress start();
  Progress poll();

  const Handler& handler_;
  Request request_;
  Share body_share_;
  Wake wake_;
  std::unique_ptr<DeferredResponse> deferred_;
  bool has_responded_ = false;  // in part
  std::unique_ptr<EventStream> stream_;
};

}  // namespace outrider::server::http
