// What a real model cannot be made to show: deadlines, back-pressure, and handlers that fail.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

#include "server/http/request_parser.h"
#include "server/http/server.h"
#include "tests/catch.h"

namespace outrider::server::http {
namespace {

using namespace std::chrono_literals;

constexpr size_t kEventBytes = size_t{1} << 20U;

constexpr const char* kGet = "GET / HTTP/1.1\r\n\r\n";

template <typename Condition>
bool comes_true(Condition condition) {
  for (int i = 0; i < 6000 && !condition(); ++i) std::this_thread::sleep_for(10ms);
  return condition();
}

std::string post(const std::string& path, const std::string& body, size_t num_missing_bytes = 0) {
  return "POST " + path + " HTTP/1.1\r\nContent-Length: " + std::to_string(body.size() + num_missing_bytes) +
         "\r\n\r\n" + body;
}

struct TestServer {
  explicit TestServer(const Handler& handler, const Limits& limits = {}) {
    std::vector<Listener> listeners;
    port = listeners.emplace_back("127.0.0.1", 0).port();
    server.emplace(std::move(listeners), handler, ServerOptions{.limits = limits, .num_workers = 1});
  }

  int port;
  std::optional<Server> server;
};

class Client {
 public:
  Client(const TestServer& server, const std::string& bytes) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    const sockaddr_in address{AF_INET, htons(static_cast<uint16_t>(server.port)), {htonl(INADDR_LOOPBACK)}};
    const timeval patience{60, 0};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    REQUIRE(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    write(bytes);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { close(socket_); }

  void write(const std::string& bytes) const {
    REQUIRE(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  }

  // Without `last`, until the server closes the connection.
  [[nodiscard]] std::string read(std::string_view last = {}) const {
    std::string text;
    std::array<char, 4096> buffer{};
    while (last.empty() || text.find(last) == std::string::npos) {
      const ssize_t num_bytes = recv(socket_, buffer.data(), buffer.size(), 0);
      REQUIRE(num_bytes >= 0);
      if (num_bytes == 0) break;
      text.append(buffer.data(), num_bytes);
    }
    return text;
  }

 private:
  int socket_;
};

class Stream final : public EventStream {
 public:
  explicit Stream(std::function<bool(std::string&)> on_poll) : on_poll_(std::move(on_poll)) {}
  bool poll(std::string& events) override { return on_poll_(events); }

 private:
  std::function<bool(std::string&)> on_poll_;
};

// "ab", and "cd" after some polls that no Wake asks for.
class PartialResponse final : public DeferredResponse {
 public:
  explicit PartialResponse(bool fails) : fails_(fails) {}
  std::optional<Response> poll() override { return Response{.body = "ab", .is_partial = true}; }
  bool poll_rest(std::string& body) override {
    if (fails_) throw std::runtime_error("thrown");
    if (++num_polls_ == 2) body += "cd";
    return num_polls_ == 3;
  }

 private:
  bool fails_;
  int num_polls_ = 0;
};

struct TestHandler final : Handler {
  std::optional<Response> screen(const Request& request) const override {
    return request.path == "/forbidden" ? std::optional(Response{403, "<no>"}) : std::nullopt;
  }

  Reply handle(const Request& request, const Wake& wake) const override {
    if (request.path == "/slow") {
      is_worker_held = true;
      is_worker_held.wait(true);
    }
    if (request.path == "/header") return Response{.body = "<>", .headers = {{"A", "b\r\nForged: 1"}, {"Kept", "1"}}};
    if (request.path == "/throw") throw std::runtime_error("thrown");
    if (request.path == "/busy") return Response{503, "<>"};
    if (request.path == "/full") return Response{.status = 503, .body = "<>", .headers = {{"Retry-After", "7"}}};
    if (request.path == "/parts") return std::make_unique<PartialResponse>(request.body == "fail");
    if (request.path == "/silent") return std::make_unique<Stream>([](std::string&) { return false; });
    if (request.path != "/flood") return Response{.body = "<" + request.body + ">"};
    const std::shared_ptr<void> on_destroy(nullptr, [this](void*) { is_flood_over = true; });
    return std::make_unique<Stream>([this, wake, on_destroy](std::string& events) {
      wake();
      events.append(kEventBytes, 'x');
      return ++num_flood_polls == 1000;
    });
  }

  Response error(const Request& /*request*/, int status, const std::string& message) const override {
    return {status, "<" + message + ">"};
  }

  void release_worker() const {
    is_worker_held = false;
    is_worker_held.notify_all();
  }

  mutable std::atomic<bool> is_worker_held = false;
  mutable std::atomic<int> num_flood_polls = 0;
  mutable std::atomic<bool> is_flood_over = false;
};

TEST_CASE("an idle connection is closed, and a half-sent request is told why") {
  const TestHandler handler;
  const TestServer server(handler, {.idle_time = 500ms, .transfer_time = 500ms});
  const Client idle(server, "");
  const Client in_header(server, "GET / HT");
  const Client in_body(server, "POST / HTTP/1.1\r\nContent-Length: 5\r\n\r\nab");
  CHECK(idle.read() == "");
  CHECK_THAT(in_header.read(), ContainsSubstring("408") && ContainsSubstring("headers did not arrive"));
  CHECK_THAT(in_body.read(), ContainsSubstring("408") && ContainsSubstring("body did not arrive"));
}

TEST_CASE("a stream is not polled past what its reader takes, and ends if the reader stalls") {
  const TestHandler handler;
  const TestServer server(handler, {.transfer_time = 200ms});
  const Client client(server, "GET /flood HTTP/1.1\r\n\r\n");
  CHECK(comes_true([&] { return handler.is_flood_over.load(); }));
  CHECK(handler.num_flood_polls < 100);  // the kernel's buffers take a few
}

TEST_CASE("a silent stream gets comments") {
  const TestHandler handler;
  const TestServer server(handler, {.heartbeat_time = 1ms});
  const std::string two_comments = "3\r\n:\n\n\r\n3\r\n:\n\n\r\n";
  CHECK_THAT(Client(server, "GET /silent HTTP/1.1\r\n\r\n").read(two_comments), ContainsSubstring(two_comments));
}

TEST_CASE("a partial response comes in chunks with no comments, and without its last if it fails") {
  const TestHandler handler;
  const TestServer server(handler, {.heartbeat_time = 1ms});
  const Client whole(server, post("/parts", "") + post("/", "next"));
  const Client old(server, "GET /parts HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  const Client failed(server, post("/parts", "fail"));
  CHECK_THAT(whole.read("<next>"), ContainsSubstring("chunked\r\n\r\n2\r\nab\r\n2\r\ncd\r\n0\r\n\r\nHTTP/1.1 200"));
  CHECK(old.read().ends_with("utf-8\r\n\r\nabcd"));
  CHECK(failed.read().ends_with("chunked\r\n\r\n2\r\nab\r\n"));
}

TEST_CASE("every 503 says when to try again") {
  const TestHandler handler;
  const TestServer server(handler);
  CHECK_THAT(Client(server, post("/busy", "")).read("<>"), ContainsSubstring("Retry-After: 1"));
  CHECK_THAT(Client(server, post("/full", "")).read("<>"),
             ContainsSubstring("Retry-After: 7") && !ContainsSubstring("Retry-After: 1"));
}

TEST_CASE("pipelined requests are answered in order, also past a handler that throws") {
  const TestHandler handler;
  const TestServer server(handler);
  const Client client(server, post("/", "a") + post("/throw", "b"));
  client.write(post("/", "c"));
  const std::string replies = client.read("<c>");
  CHECK(replies.find("<a>") < replies.find("HTTP/1.1 500"));
  CHECK(replies.find("<thrown>") < replies.find("<c>"));
}

TEST_CASE("requests without a body, and streams, do not wait for a busy worker") {
  const TestHandler handler;
  const TestServer server(handler);
  const Client slow(server, post("/slow", "a"));
  REQUIRE(comes_true([&] { return handler.is_worker_held.load(); }));
  CHECK_THAT(Client(server, kGet).read("<>"), ContainsSubstring("200 OK"));
  CHECK_THAT(Client(server, "GET /flood HTTP/1.1\r\n\r\n").read("xxx"), ContainsSubstring("xxx"));
  handler.release_worker();
  CHECK_THAT(slow.read("<a>"), ContainsSubstring("200 OK"));
}

TEST_CASE("a screened request is answered before its body has come") {
  const TestHandler handler;
  const TestServer server(handler);
  CHECK_THAT(Client(server, post("/forbidden", "", 1000)).read(), ContainsSubstring("403 Forbidden"));
  const Client whole(server, post("/forbidden", "a") + post("/", "b"));
  CHECK_THAT(whole.read("<b>"), ContainsSubstring("<no>") && ContainsSubstring("<b>"));
}

TEST_CASE("bodies are limited in total, by the bytes that have come") {
  const TestHandler handler;
  const TestServer server(handler, {.all_bodies_bytes = 1000});
  const Client only_announced(server, post("/", "", 1000));
  const std::string large(600, 'a');
  const Client held(server, post("/slow", large));
  REQUIRE(comes_true([&] { return handler.is_worker_held.load(); }));
  CHECK_THAT(Client(server, post("/", large)).read(), ContainsSubstring("503") && ContainsSubstring("1000 bytes"));
  handler.release_worker();
  CHECK_THAT(held.read("a>"), ContainsSubstring("200 OK"));
  CHECK_THAT(Client(server, post("/", std::string(1000, 'b'))).read("b>"), ContainsSubstring("200 OK"));
}

TEST_CASE("an upload that sits on scarce memory gives way") {
  const TestHandler handler;
  const TestServer server(handler, {.all_bodies_bytes = 150'000, .crowded_time = 500ms});
  CHECK_THAT(Client(server, post("/", std::string(100'000, 'a'), 1)).read(), ContainsSubstring("408"));
}

TEST_CASE("past the limit on connections a probe is answered, and work is refused") {
  const TestHandler handler;
  const TestServer server(handler, {.num_connections = 1});
  const Client first(server, "GET /silent HTTP/1.1\r\n\r\n");
  CHECK_THAT(Client(server, kGet).read(), ContainsSubstring("200 OK") && ContainsSubstring("Connection: close"));
  CHECK_THAT(Client(server, post("/", "a")).read(), ContainsSubstring("limit of 1 connections"));
}

TEST_CASE("idle connections give way when there are too many") {
  const TestHandler handler;
  const TestServer server(handler, {.num_connections = 1, .crowded_time = 1ms});
  CHECK(Client(server, "").read() == "");
}

TEST_CASE("a header's value cannot start another") {
  const TestHandler handler;
  const TestServer server(handler);
  CHECK_THAT(Client(server, "GET /header HTTP/1.1\r\n\r\n").read("<>"),
             ContainsSubstring("Kept: 1") && !ContainsSubstring("Forged"));
}

// The body, or the status of the refusal.
std::string parse_in_pieces(std::string_view bytes, size_t piece_bytes, Request& request) {
  const Limits limits{.header_bytes = 200, .body_bytes = 10};
  RequestParser parser(limits, request);
  std::string input;
  try {
    for (size_t start = 0; start < bytes.size() && !parser.is_done(); start += piece_bytes) {
      input += bytes.substr(start, piece_bytes);
      for (size_t num_used = 1; num_used > 0 && !input.empty() && !parser.is_done(); input.erase(0, num_used)) {
        num_used = parser.put(input);
      }
    }
  } catch (const BadRequest& failure) {
    return std::to_string(failure.status);
  }
  return parser.is_done() ? request.body : "unfinished";
}

TEST_CASE("a request reads the same however it is cut") {
  const size_t piece_bytes = GENERATE(1, 2, 3, 7, 50, 1000);
  const std::string chunked = "POST http://host/a?b=c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
  Request request;
  CHECK(parse_in_pieces("\r\n" + chunked + "2\r\nab\r\n1;x=y\r\nc\r\n0\r\nX-Api-Key: late\r\n\r\n", piece_bytes,
                        request) == "abc");
  CHECK(request.path + " " + request.query + " " + request.x_api_key == "/a b=c ");

  const auto outcome = [&](const std::string& bytes) {
    Request other;
    return parse_in_pieces(bytes, piece_bytes, other);
  };
  std::string many_fields = "GET / HTTP/1.1\r\n";
  for (int i = 0; i < 40; ++i) many_fields += "A: b\r\n";
  CHECK(outcome(many_fields + "\r\n") == "431");
  CHECK(outcome(chunked + "1;" + std::string(300, 'x')) == "431");
  CHECK(outcome(post("/", "0123456789")) == "0123456789");
  CHECK(outcome(post("/", "0123456789a")) == "413");
  CHECK(outcome(chunked + "6\r\nabcdef\r\n5\r\nabcde\r\n") == "413");
  CHECK(outcome("POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n") == "400");
}

}  // namespace
}  // namespace outrider::server::http
