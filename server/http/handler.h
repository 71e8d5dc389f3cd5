// What the HTTP server asks of the application. Nothing here depends on Beast or Asio.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace outrider::server::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  std::string method;         // HEAD arrives as GET
  std::string path;           // without the query
  std::string authorization;  // these two headers, or empty
  std::string x_api_key;
  std::string body;
  std::string id;  // for logs: letters, digits, dashes, dots and underscores
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();  // of its last byte
  std::string query;  // after the question mark, as it was sent
  std::string origin;
  std::string preflight_method;  // Access-Control-Request-Method, and -Headers
  std::string preflight_headers;
};

struct Response {
  int status = 200;
  std::string body;
  std::string content_type = "application/json; charset=utf-8";
  Headers headers;          // one with a control character is left out
  bool is_partial = false;  // the body is only its start, and the DeferredResponse that gave it has the rest
};

// Asks the server to poll the reply again. Safe from any thread, and never blocks.
using Wake = std::function<void()>;

// The two kinds of reply that take time. Each is polled at first and after every Wake, by one thread at a time, and is
// destroyed as soon as the client goes away.
class DeferredResponse {
 public:
  virtual ~DeferredResponse() = default;
  [[nodiscard]] virtual std::optional<Response> poll() = 0;
  // Takes the place of poll() after a partial response. Appends more of the body, and returns whether that has ended.
  // It is called whenever all that it gave has been sent, and else after a Wake, and now and then. The status has gone
  // out, so an exception breaks the connection.
  [[nodiscard]] virtual bool poll_rest(std::string& /*body*/) { return true; }
};

// It is not polled while earlier events wait to be sent, which is how a slow reader slows its source.
class EventStream {
 public:
  virtual ~EventStream() = default;
  // Appends whole server-sent events, and returns whether the stream has ended.
  [[nodiscard]] virtual bool poll(std::string& events) = 0;
  // Appends the error that ends the stream early. If it appends nothing, the client sees a broken connection instead.
  virtual void interrupt(int /*status*/, const std::string& /*message*/, std::string& /*events*/) {}
};

inline void append_event(std::string& events, std::string_view one_line) {
  events.append("data: ").append(one_line).append("\n\n");
}

using Reply = std::variant<Response, std::unique_ptr<DeferredResponse>, std::unique_ptr<EventStream>>;

// Called from many threads at once. Where a request was malformed, only its id may be known.
class Handler {
 public:
  virtual ~Handler() = default;
  // May answer from the headers alone, so that the body of a request that will be refused is never held.
  [[nodiscard]] virtual std::optional<Response> screen(const Request& /*request*/) const { return std::nullopt; }
  // A request with a body is handled on a worker thread; one without, on a socket thread, so it must be quick.
  [[nodiscard]] virtual Reply handle(const Request& request, const Wake& wake) const = 0;
  // Words a failure that the server found by itself, or an exception from a reply or from handle().
  [[nodiscard]] virtual Response error(const Request& request, int status, const std::string& message) const = 0;
  // For every response to this request, streams and errors included.
  [[nodiscard]] virtual Headers common_headers(const Request& /*request*/) const { return {}; }
  // Once a request, before its status is sent.
  virtual void note_response(const Request& /*request*/, int /*status*/) const {}
};

}  // namespace outrider::server::http
